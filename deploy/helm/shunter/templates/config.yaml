apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shunter.name" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
data:
  shunter.toml: | {{- include "shunter.config" . | nindent 4 }}
