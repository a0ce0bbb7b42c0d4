# Shunter, Prometheus and Grafana, for one trusted machine: there are no passwords, and the ports are
# on loopback. MODELS is a model repository.
name: shunter

services:
  shunter:
    image: shunter:0.1.0-cpu
    build: {context: ../.., dockerfile: deploy/container/Dockerfile, target: cpu}
    command: [--insecure]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes:
      - ${MODELS:-models}:/models:ro
      - state:/var/lib/shunter
      - socket:/run/shunter

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shunter.json
    volumes:
      - ./monitoring/datasource.yml:/etc/grafana/provisioning/datasources/shunter.yml:ro
      - ./monitoring/dashboards.yml:/etc/grafana/provisioning/dashboards/shunter.yml:ro
      - ../grafana/shunter.json:/etc/grafana/dashboards/shunter.json:ro

volumes: {models: {}, state: {}, socket: {}, metrics: {}}
