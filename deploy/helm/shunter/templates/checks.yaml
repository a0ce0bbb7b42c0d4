{{- /* What values.schema.json cannot say, because it ties one key to another. */ -}}
{{- with .Values }}
{{- if not (or .insecure .tls.enabled) }}
  {{- fail "tls.enabled: false needs insecure: true" }}
{{- end }}
{{- if not (or .insecure .tokens.enabled) }}
  {{- fail "tokens.enabled: false needs insecure: true" }}
{{- end }}
{{- if and .autoscaling.enabled (eq .shape "DaemonSet") }}
  {{- fail "autoscaling.enabled: a DaemonSet cannot be scaled; set shape: Deployment" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas: it is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and (include "shunter.sharedState" $) (or (eq .shape "DaemonSet") .autoscaling.enabled (gt (int .replicas) 1)) }}
  {{- fail "stateVolume: pods cannot share one; use an ephemeral volume, or a Deployment with replicas: 1" }}
{{- end }}
{{- range $name, $tenant := .tenants }}
  {{- if and $tenant.domain (ne $tenant.domain "default") (not (hasKey $.Values.domains $tenant.domain)) }}
    {{- fail (printf "tenants.%s.domain: %q is not under domains" $name $tenant.domain) }}
  {{- end }}
{{- end }}
{{- if .tokens.enabled }}
  {{- if not .tokens.credentials }}
    {{- fail "tokens.credentials: there must be at least one" }}
  {{- end }}
  {{- range $name, $credential := .tokens.credentials }}
    {{- if and $credential.tenant (ne $credential.tenant "default") (not (hasKey $.Values.tenants $credential.tenant)) }}
      {{- fail (printf "tokens.credentials.%s.tenant: %q is not under tenants" $name $credential.tenant) }}
    {{- end }}
  {{- end }}
  {{- if and (include "shunter.wanted" (list $ .monitoring.serviceMonitor "ServiceMonitor")) (not (has "admin" (dig "metrics" "roles" list .tokens.credentials))) }}
    {{- fail "tokens.credentials.metrics: the ServiceMonitor needs it, with the role admin" }}
  {{- end }}
{{- end }}
{{- end }}
