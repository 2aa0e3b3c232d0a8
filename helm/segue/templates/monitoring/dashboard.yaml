{{- $dashboard := .Values.monitoring.dashboard }}
{{- if $dashboard.enabled }}
{{- $name := print (include "segue.fullname" .) "-dashboard" }}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- /* Grafana refuses two dashboards with one uid or title. */}}
{{- $own := dict "uid" (print "segue-" (sha256sum $release | trunc 12)) "title" (printf "Segue (%s)" $release) }}
{{- $content := .Files.Get "files/dashboard.json" | fromJson | merge $own }}
{{- $chosen := dict "namespace" .Release.Namespace "fleet" .Release.Name }}
{{- range $variable := $content.templating.list }}
{{- with get $chosen $variable.name }}
{{- $_ := set $variable "current" (dict "text" . "value" .) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "segue.metadata" (dict "root" . "name" $name "labels" $dashboard.labels) | nindent 2 }}
data:
  {{ $content.uid }}.json: {{ toJson $content | quote }}
{{- end }}
