{{- $router := .Values.router }}
{{- $part := dict "root" . "component" "router" "settings" $router -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" $part | nindent 6 }}
  template:
    metadata:
      {{- include "segue.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "segue.podSpec" $part | nindent 6 }}
      {{- include "segue.spread" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.preStopDelay (ceil $router.drainTimeout) 10 }}
      containers:
        - name: router
          image: {{ include "segue.routerImage" . | quote }}
          {{- include "segue.container" $part | nindent 10 }}
          args:
            - router
            {{- /* A pool at zero has no worker to list its model and create its queue. */}}
            - {{ print "--declare-model=" (include "segue.models" .) | quote }}
            - {{ print "--routes=" (include "segue.routes" .) | quote }}
            {{- /* Metrics need no key and name tenants, so they get a port that nothing publishes. */}}
            - --metrics-port=9090
            {{- /* Some controllers send to a terminating pod until its probe fails, which a preStop hook would put off. */}}
            - --drain-delay={{ $router.preStopDelay }}
            - --max-queue={{ toJson $router.maxQueue }}
            {{- with .Values.streams.storageDays }}
            - --storage-days={{ toJson . }}
            {{- end }}
            {{- if ($router.tenants).existingSecret }}
            - {{ print "--tenants=/etc/segue/tenants/" ($router.tenants.key | default "tenants.yaml") | quote }}
            {{- end }}
            {{- range $router.allowedMediaDomains }}
            - {{ print "--allowed-media-domains=" . | quote }}
            {{- end }}
            {{- range $router.corsOrigins }}
            - {{ print "--cors-origin=" . | quote }}
            {{- end }}
            {{- include "segue.args" $part | nindent 12 }}
          env:
            {{- with $router.apiKeys.existingSecret }}
            {{- include "segue.secretEnv" (list "API_KEYS" . $router.apiKeys.key) | nindent 12 }}
            {{- /* An empty variable counts as unset and would open the API. With the comma it is an error. */}}
            - {name: SEGUE_API_KEY, value: "$(API_KEYS),"}
            {{- end }}
            {{- if include "segue.router.needsKeys" . }}
            {{- /* The chart cannot see whether the file of tenants has a key. */}}
            - {name: SEGUE_REQUIRE_API_KEY, value: "true"}
            {{- end }}
            {{- $resources := $router.resources | default dict }}
            {{- $hasMemory := or ($resources.requests).memory ($resources.limits).memory }}
            {{- if and $hasMemory (not (hasKey ($router.env | default dict) "SEGUE_MAX_MEMORY_MIB")) }}
            {{- /* Kubernetes takes the limit as the request if only that is given. */}}
            - name: SEGUE_MAX_MEMORY_MIB
              valueFrom:
                resourceFieldRef: {resource: requests.memory, divisor: 1Mi}
            {{- end }}
            {{- include "segue.env" $part | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          {{- /* A new router gets no calls until it can serve them, however long NATS takes to start. */}}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 1800
          {{- /* On /readyz, all routers would leave the Service when NATS is down, and callers would get no 503. */}}
          readinessProbe:
            httpGet: {path: /servingz, port: http}
            periodSeconds: 1
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- if ($router.tenants).existingSecret }}
            {{- /* The whole folder is mounted, as Kubernetes never updates a subPath. */}}
            - {name: tenants, mountPath: /etc/segue/tenants, readOnly: true}
            {{- end }}
            {{- include "segue.volumeMounts" $part | nindent 12 }}
      volumes:
        {{- with ($router.tenants).existingSecret }}
        - {name: tenants, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "segue.volumes" $part | nindent 8 }}
---
{{ include "segue.disruptionBudget" $part }}
