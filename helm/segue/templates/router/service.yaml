{{- $part := dict "root" . "component" "router" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
  {{- with .Values.router.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  selector:
    {{- include "segue.selectorLabels" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.router.service.port }}, targetPort: http, appProtocol: http}
