{{- $ingress := .Values.ingress }}
{{- $part := dict "root" . "component" "router" }}
{{- if $ingress.enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ list $ingress.host | compact | toJson }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service:
                name: {{ include "segue.name" $part }}
                port: {name: http}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
