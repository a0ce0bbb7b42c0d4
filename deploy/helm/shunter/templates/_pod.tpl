{{- define "shunter.pod" -}}
{{- $onEachNode := eq .Values.shape "DaemonSet" -}}
{{- $scheme := ternary "HTTPS" "HTTP" .Values.tls.enabled -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if .Values.gpu.count }}
  {{- $resources = merge (dict "limits" (dict .Values.gpu.resource (int .Values.gpu.count))) $resources }}
{{- end -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.draining.delaySeconds .Values.draining.seconds 10 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  {{- with .Values.gpu.groups }}
  supplementalGroups: {{ toJson . }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := dict "imagePullSecrets" .Values.image.pullSecrets "runtimeClassName" .Values.gpu.runtimeClassName "nodeSelector" .Values.nodeSelector "affinity" .Values.affinity "priorityClassName" .Values.priorityClassName }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.count }}
  {{- $tolerations = append $tolerations (dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
tolerations: {{ toJson $tolerations }}
{{- if $onEachNode }}
initContainers:
  # The kubelet makes the folder as root. Its owner needs no capability to open it to its own group.
  - name: socket-folder
    image: {{ include "shunter.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    command: [sh, -c, "chgrp 65532 /run/shunter && chmod 775 /run/shunter"]
    securityContext:
      runAsNonRoot: false
      runAsUser: 0
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: socket, mountPath: /run/shunter}
{{- else }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "shunter.selector" . | nindent 8 }}
{{- end }}
containers:
  - name: shunter
    image: {{ include "shunter.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    command: [shunterd, --config, /etc/shunter/shunter.toml]
    ports:
      - {name: http, containerPort: 8000}
      - {name: grpc, containerPort: 8001}
    resources: {{ toJson $resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    terminationMessagePolicy: FallbackToLogsOnError
    startupProbe:
      httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
      periodSeconds: 1
      failureThreshold: {{ int .Values.startSeconds }}
    readinessProbe:
      httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
      periodSeconds: 2
      timeoutSeconds: 2
    livenessProbe:
      httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
      timeoutSeconds: 5
      failureThreshold: 6
    {{- if .Values.draining.delaySeconds }}
    lifecycle:
      preStop:
        sleep: {seconds: {{ int .Values.draining.delaySeconds }}}
    {{- end }}
    volumeMounts:
      - {name: config, mountPath: /etc/shunter, readOnly: true}
      - {name: state, mountPath: /var/lib/shunter}
      - {name: socket, mountPath: /run/shunter}
      {{- if .Values.modelVolume }}
      - {name: models, mountPath: /models, readOnly: true}
      {{- end }}
      {{- if .Values.tls.enabled }}
      - {name: tls, mountPath: /etc/shunter-tls, readOnly: true}
      {{- end }}
      {{- if .Values.tokens.enabled }}
      - {name: tokens, mountPath: /etc/shunter-tokens, readOnly: true}
      {{- end }}
volumes:
  - {name: config, configMap: {name: {{ include "shunter.name" . }}}}
  - {{ merge (dict "name" "state") (.Values.stateVolume | default (dict "emptyDir" dict)) | toJson }}
  {{- if $onEachNode }}
  - {name: socket, hostPath: {path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate}}
  {{- else }}
  - {name: socket, emptyDir: {}}
  {{- end }}
  {{- with .Values.modelVolume }}
  {{- /* A read-only mount is not enough: fsGroup would still change the files' group and mode. */}}
  {{- $volume := deepCopy . }}
  {{- range $source := pick $volume "persistentVolumeClaim" "csi" "nfs" "iscsi" "fc" }}
    {{- $_ := set $source "readOnly" true }}
  {{- end }}
  - {{ merge (dict "name" "models") $volume | toJson }}
  {{- end }}
  {{- if .Values.tls.enabled }}
  - {name: tls, secret: {secretName: {{ include "shunter.tlsSecret" . | quote }}, defaultMode: 0440}}
  {{- end }}
  {{- if .Values.tokens.enabled }}
  - {name: tokens, secret: {secretName: {{ include "shunter.tokenSecret" . | quote }}, defaultMode: 0440}}
  {{- end }}
{{- end -}}
