{{- if not .Values.nats.url }}
{{- $part := dict "root" . "component" "nats" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "segue.selectorLabels" $part | nindent 4 }}
  ports:
    - {name: client, port: 4222, targetPort: client, appProtocol: tcp}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "segue.metadata" (merge (dict "name" (print (include "segue.nats.name" .) "-headless")) $part) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* No server becomes ready before it has found the others. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "segue.selectorLabels" $part | nindent 4 }}
  ports:
    - {name: client, port: 4222, targetPort: client, appProtocol: tcp}
    - {name: cluster, port: 6222, targetPort: cluster, appProtocol: tcp}
{{- end }}
