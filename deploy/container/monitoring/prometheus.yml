global:
  scrape_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: shunter
    static_configs:
      - targets: ["shunter:8000"]
