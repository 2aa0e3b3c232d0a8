{{- $route := .Values.httpRoute | default dict }}
{{- $part := dict "root" . "component" "router" }}
{{- if $route.enabled -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
  {{- with $route.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- toYaml $route.parentRefs | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      {{- /* These cover a whole response, streamed or not. Gateways built on Envoy would end it after 15 s. */}}
      timeouts:
        request: {{ $route.timeout | default 0 | toJson }}s
        backendRequest: {{ $route.timeout | default 0 | toJson }}s
      backendRefs:
        - name: {{ include "segue.name" $part }}
          port: {{ .Values.router.service.port }}
{{- end }}
