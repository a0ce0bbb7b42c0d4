{{/* JSON's strings, numbers and arrays are TOML's too. */}}
{{- define "shunter.keys" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end -}}

{{- define "shunter.config" -}}
version = 1
listen = "0.0.0.0:8001"
http = "0.0.0.0:8000"
socket = "/run/shunter/socket"
state-dir = "/var/lib/shunter/state"
drain = {{ int .Values.draining.seconds }}
insecure = {{ .Values.insecure }}
{{- if .Values.modelVolume }}
model-repository = "/models"
{{- end }}
{{- if .Values.tls.enabled }}
tls-certificate = "/etc/shunter-tls/tls.crt"
tls-key = "/etc/shunter-tls/tls.key"
{{- end }}
{{- include "shunter.keys" .Values.settings }}
{{- range $name, $keys := .Values.domains }}

[domains.{{ $name }}]
{{- include "shunter.keys" $keys }}
{{- end }}
{{- range $name, $keys := .Values.tenants }}

[tenants.{{ $name }}]
{{- include "shunter.keys" $keys }}
{{- end }}
{{- if .Values.tokens.enabled }}
{{- range $name, $credential := .Values.tokens.credentials }}

[[credentials]]
tenant = {{ $credential.tenant | default "default" | toJson }}
roles = {{ toJson $credential.roles }}
token-file = "/etc/shunter-tokens/{{ $name }}"
{{- end }}
{{- end }}
{{- end -}}
