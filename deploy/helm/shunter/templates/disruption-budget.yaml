{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "shunter.name" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
spec:
  {{- if eq .Values.shape "DaemonSet" }}
  minAvailable: {{ int .Values.disruptionBudget.minAvailable }}
  {{- else }}
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shunter.selector" . | nindent 6 }}
{{- end }}
