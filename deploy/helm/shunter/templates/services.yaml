apiVersion: v1
kind: Service
metadata:
  name: {{ include "shunter.name" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.shape "DaemonSet" }}
  internalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "shunter.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Its name resolves to every ready pod, for gRPC clients that balance their calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shunter.name" . }}-pods
  labels: {{- include "shunter.labels" . | nindent 4 }}
    app.kubernetes.io/component: pods
spec:
  clusterIP: None
  selector: {{- include "shunter.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
