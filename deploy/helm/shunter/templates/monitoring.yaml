{{- $name := include "shunter.name" . }}
{{- $labels := merge (include "shunter.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if include "shunter.wanted" (list . .Values.monitoring.serviceMonitor "ServiceMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "shunter.selector" . | nindent 6 }}
      app.kubernetes.io/component: pods
  endpoints:
    - port: http
      interval: {{ .Values.monitoring.interval }}
      {{- if .Values.tls.enabled }}
      scheme: https
      tlsConfig:
        serverName: {{ $name }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ include "shunter.tlsSecret" . | quote }}, key: ca.crt}
      {{- end }}
      {{- if .Values.tokens.enabled }}
      authorization:
        credentials: {name: {{ include "shunter.tokenSecret" . | quote }}, key: metrics}
      {{- end }}
{{- end }}
{{- if include "shunter.wanted" (list . .Values.monitoring.alerts "PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- include "shunter.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  shunter.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
