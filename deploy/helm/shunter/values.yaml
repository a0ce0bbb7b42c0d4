# Deployment: replicas behind a Service. DaemonSet: one on each node, which offers its socket there.
shape: Deployment
replicas: 2

image:
  repository: shunter
  # Default: VERSION-cuda with NVIDIA's GPUs, VERSION-vulkan with others, and VERSION-cpu with none.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # For each pod. Give a DaemonSet as many as its nodes have.
  count: 1
  resource: nvidia.com/gpu
  runtimeClassName: ""
  # For Vulkan: the numbers of the groups that own the nodes' /dev/dri.
  groups: []

resources:
  requests: {cpu: 500m, memory: 1Gi}

# Any volume sources, such as {persistentVolumeClaim: {claimName: models}}. The first is the model
# repository, and is read-only; user 65532 must be able to read its files. No two pods can share
# the second.
modelVolume: {}
stateVolume: {}

# As in docs/configuration.md. The chart itself sets addresses, paths, TLS, credentials and `drain`.
settings: {}
tenants: {}
domains: {}

tls:
  enabled: true
  # Has tls.crt, tls.key and, for the ServiceMonitor, ca.crt. Default: the chart makes one.
  secretName: ""

tokens:
  enabled: true
  # Has a token under each credential's name. Default: the chart makes one, with random tokens.
  secretName: ""
  # `tenant` defaults to "default". Set one to null to drop it.
  credentials:
    client: {roles: [invoke]}
    admin: {roles: [invoke, load, admin]}
    metrics: {roles: [admin]}

# Must be true to turn TLS or tokens off.
insecure: false

# Of a DaemonSet: the node's folder that gets the socket. Its group and mode are changed, so its name
# must start with "shunter".
socketFolder: /run/shunter

service:
  type: ClusterIP
  annotations: {}

# How long the repository's models may take to load.
startSeconds: 600

draining:
  # How long a deleted pod goes on accepting, while Services and clients drop its address.
  delaySeconds: 5
  # How long accepted work may then take.
  seconds: 30

disruptionBudget:
  enabled: true
  # Of a Deployment.
  maxUnavailable: 1
  # Of a DaemonSet, for which Kubernetes takes no other kind.
  minAvailable: 1

# Of a Deployment. It needs an adapter for the custom metrics API: see docs/kubernetes.md.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  queueMilliseconds: 10

monitoring:
  # auto: if the cluster has the Prometheus Operator.
  serviceMonitor: auto
  alerts: auto
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: true
  interval: 15s
  # What your Prometheus selects monitors and rules by.
  labels: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
