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
{{- /*
A pod's own name exists only while the pod has an address, and DNS caches remember a missing name or an old address for
30 s. So servers and clients use these Services, which come before the pods and keep their addresses.
*/}}
{{- range $index := until (int .Values.nats.builtin.replicas) }}
{{- $pod := printf "%s-%d" (include "segue.nats.name" $) $index }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "segue.metadata" (merge (dict "name" $pod) $part) | nindent 2 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "segue.selectorLabels" $part | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $pod }}
  ports:
    - {name: client, port: 4222, targetPort: client, appProtocol: tcp}
    - {name: cluster, port: 6222, targetPort: cluster, appProtocol: tcp}
{{- end }}
{{- end }}
