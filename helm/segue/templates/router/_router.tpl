{{/* The value that opens the routers to callers outside the cluster, unless those may call without a key. */}}
{{- define "segue.router.needsKeys" -}}
{{- $router := .Values.router -}}
{{- if $router.allowAnonymous -}}
{{- else if .Values.ingress.enabled -}}
ingress.enabled
{{- else if ne $router.service.type "ClusterIP" -}}
router.service.type {{ $router.service.type }}
{{- end -}}
{{- end -}}
