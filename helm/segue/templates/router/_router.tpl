{{/* The value that opens the routers to callers outside the cluster, if one does. */}}
{{- define "segue.router.publishedBy" -}}
{{- if .Values.ingress.enabled -}}
ingress.enabled
{{- else if (.Values.httpRoute).enabled -}}
httpRoute.enabled
{{- else if ne .Values.router.service.type "ClusterIP" -}}
router.service.type {{ .Values.router.service.type }}
{{- end -}}
{{- end -}}

{{/* The same, unless those callers may call without a key. */}}
{{- define "segue.router.needsKeys" -}}
{{- if not .Values.router.allowAnonymous -}}
{{- include "segue.router.publishedBy" . -}}
{{- end -}}
{{- end -}}
