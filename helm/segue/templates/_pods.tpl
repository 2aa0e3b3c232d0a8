{{/* What the chart's pods have in common. Each takes a part, with its values as `settings`. */}}

{{- define "segue.podMetadata" -}}
labels:
  {{- merge (include "segue.selectorLabels" . | fromYaml) (.settings.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (dict) (.annotations | default dict) (.settings.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "segue.podSpec" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
{{- /* A Service's links would be read as settings: every SEGUE_ variable is a flag. */}}
enableServiceLinks: false
securityContext:
  {{- include "segue.overlay" (list $values.podSecurityContext .settings.podSecurityContext) | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.settings $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "segue.spread" -}}
{{- $selector := dict "labelSelector" (dict "matchLabels" (include "segue.selectorLabels" . | fromYaml)) -}}
{{- $preferred := list -}}
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" -}}
{{- $preferred = append $preferred (dict "maxSkew" 1 "topologyKey" . "whenUnsatisfiable" "ScheduleAnyway") -}}
{{- end -}}
topologySpreadConstraints:
  {{- range .settings.topologySpreadConstraints | default $preferred }}
  - {{ ternary . (merge (deepCopy .) $selector) (hasKey . "labelSelector") | toYaml | indent 4 | trim }}
  {{- end }}
{{- end -}}

{{- define "segue.container" -}}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
securityContext:
  {{- include "segue.overlay" (list .root.Values.securityContext .settings.securityContext) | nindent 2 }}
{{- with .settings.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* The first of two maps with the second laid over it. */}}
{{- define "segue.overlay" -}}
{{- mergeOverwrite (first . | default dict | deepCopy) (last . | default dict | deepCopy) | toYaml -}}
{{- end -}}

{{/* Numbers go through toJson here and elsewhere, as Helm would print a million as 1e+06. */}}
{{- define "segue.args" -}}
{{- $values := .root.Values -}}
- "--host={{ $values.listenAddress }}"
- --port=8000
- --log-level={{ $values.logLevel }}
- --log-format={{ $values.logFormat }}
- --retention={{ toJson $values.streams.retention }}
{{- with $values.streams.replicas }}
- --replicas={{ . }}
{{- end }}
{{- if $values.accessLog }}
- --access-log
{{- end }}
- --drain-timeout={{ toJson .settings.drainTimeout }}
{{- range .settings.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{- define "segue.env" -}}
{{- include "segue.nats.clientEnv" .root }}
{{- with (.root.Values.tracing).endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- range $name, $value := .settings.env }}
- name: {{ quote $name }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end -}}

{{/* Takes a list: the variable, the Secret and its key. */}}
{{- define "segue.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end -}}

{{- define "segue.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range $name, $_ := include "segue.nats.clientSecrets" .root | fromYaml }}
- {name: {{ $name }}, mountPath: /etc/segue/{{ $name }}, readOnly: true}
{{- end }}
{{- with .settings.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "segue.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range $name, $secret := include "segue.nats.clientSecrets" .root | fromYaml }}
- {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
{{- end }}
{{- with .settings.volumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "segue.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "segue.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .settings.maxUnavailable }}
  {{- /* A pod that cannot start serves nobody, and must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" . | nindent 6 }}
{{- end -}}
