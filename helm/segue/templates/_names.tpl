{{/* At most 24 characters, so that the longest name made from it, KEDA's for a pool's autoscaler, fits in 63. */}}
{{- define "segue.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-segue" .Release.Name) (contains "segue" .Release.Name) -}}
{{- if or (gt (len $name) 24) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
{{- $name = printf "segue-%s-%s" ($name | replace "." "-" | trunc 11 | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end -}}

{{/* A "part" is a dict of the chart's `root`, a `component`, and for workers the `pool`'s name. */}}
{{- define "segue.selectorLabels" -}}
app.kubernetes.io/name: segue
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
segue-pool: {{ . | quote }}
{{- end }}
{{- end -}}

{{- define "segue.name" -}}
{{- list (include "segue.fullname" .root) .component .pool | compact | join "-" -}}
{{- end -}}

{{/* Takes a part, and optionally a `name` and more `labels`. */}}
{{- define "segue.metadata" -}}
name: {{ .name | default (include "segue.name" .) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "segue.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Takes the `root` and an image's `name`. */}}
{{- define "segue.image" -}}
{{- $image := .root.Values.image -}}
{{- list (trimSuffix "/" $image.registry) .name | compact | join "/" }}:{{ $image.tag | default .root.Chart.AppVersion -}}
{{- end -}}

{{- define "segue.routerImage" -}}
{{- .Values.router.image | default (include "segue.image" (dict "root" . "name" "segue-router")) -}}
{{- end -}}

{{/* The PromQL matchers for this release's series. The PodMonitor adds `fleet`. */}}
{{- define "segue.matchers" -}}
namespace="{{ .Release.Namespace }}",fleet="{{ .Release.Name }}"
{{- end -}}
