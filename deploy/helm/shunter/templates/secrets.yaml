{{- /* An upgrade keeps what the install made. */ -}}
{{- $name := include "shunter.name" . }}
{{- if and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "shunter.tlsSecret" .)).data }}
{{- if not $data }}
  {{- $hosts := list "localhost" }}
  {{- range $service := list $name (printf "%s-pods" $name) }}
    {{- range $suffix := list "" ".%" ".%.svc" ".%.svc.cluster.local" }}
      {{- $hosts = append $hosts (print $service (replace "%" $.Release.Namespace $suffix)) }}
    {{- end }}
  {{- end }}
  {{- $authority := genCA (printf "%s-ca" $name) 3650 }}
  {{- $pair := genSignedCert $name (list "127.0.0.1") $hosts 3650 $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "shunter.tlsSecret" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if and .Values.tokens.enabled (not .Values.tokens.secretName) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "shunter.tokenSecret" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "shunter.tokenSecret" . }}
  labels: {{- include "shunter.labels" . | nindent 4 }}
data:
  {{- range $credential, $_ := .Values.tokens.credentials }}
  {{ quote $credential }}: {{ get $kept $credential | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
