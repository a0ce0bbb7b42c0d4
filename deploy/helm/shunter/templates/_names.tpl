{{/* Short enough for the longest suffix. */}}
{{- define "shunter.name" -}}
{{- ternary .Release.Name (printf "%s-shunter" .Release.Name) (contains "shunter" .Release.Name) | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "shunter.selector" -}}
app.kubernetes.io/name: shunter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "shunter.labels" -}}
{{ include "shunter.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "shunter.tlsSecret" -}}
{{- .Values.tls.secretName | default (printf "%s-tls" (include "shunter.name" .)) -}}
{{- end -}}

{{- define "shunter.tokenSecret" -}}
{{- .Values.tokens.secretName | default (printf "%s-tokens" (include "shunter.name" .)) -}}
{{- end -}}

{{/* The image's target, which is also the kind of device that it is for. */}}
{{- define "shunter.target" -}}
{{- if not .Values.gpu.count -}} cpu
{{- else if hasPrefix "nvidia.com/" .Values.gpu.resource -}} cuda
{{- else -}} vulkan
{{- end -}}
{{- end -}}

{{- define "shunter.image" -}}
{{- .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion (include "shunter.target" .)) -}}
{{- end -}}

{{/* Not empty if two pods would get the same state directory. */}}
{{- define "shunter.sharedState" -}}
{{- $others := omit (.Values.stateVolume | default dict) "emptyDir" "ephemeral" -}}
{{- if eq .Values.shape "DaemonSet" }}{{ $others = omit $others "hostPath" }}{{ end -}}
{{- if $others }}yes{{ end -}}
{{- end -}}

{{/* Takes (list ROOT SETTING KIND). Not empty if that object of the Prometheus Operator is wanted. */}}
{{- define "shunter.wanted" -}}
{{- $setting := toString (index . 1) -}}
{{- $known := (first .).Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" (last .)) -}}
{{- if or (eq $setting "true") (and (eq $setting "auto") $known) }}yes{{ end -}}
{{- end -}}
