apiVersion: apps/v1
kind: {{ .Values.shape }}
metadata:
  name: {{ include "shunter.name" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
spec:
  {{- if eq .Values.shape "Deployment" }}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if include "shunter.sharedState" . }}
  strategy: {type: Recreate}
  {{- else }}
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ min 1 .Values.gpu.count }}}
  {{- end }}
  {{- end }}
  selector:
    matchLabels: {{- include "shunter.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "shunter.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (include "shunter.config" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec: {{- include "shunter.pod" . | nindent 6 }}
