{{- $rules := .Values.monitoring.rules }}
{{- if $rules.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "segue.metadata" (dict "root" . "labels" $rules.labels) | nindent 2 }}
spec:
  {{- $text := .Files.Get "files/rules.yaml" | replace `fleet!=""` (include "segue.matchers" .) }}
  {{- $text | replace "docs/monitoring.md" $rules.runbookUrl | fromYaml | toYaml | nindent 2 }}
{{- end }}
