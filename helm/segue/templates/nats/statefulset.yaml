{{- if not .Values.nats.url }}
{{- $nats := .Values.nats.builtin }}
{{- $name := include "segue.nats.name" . }}
{{- $secret := include "segue.nats.secret" . }}
{{- $config := include "segue.nats.config" . }}
{{- $part := dict "root" . "component" "nats" "settings" $nats "annotations" (dict "checksum/config" (sha256sum $config)) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
data:
  nats.conf: |
    {{- $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $nats.replicas }}
  serviceName: {{ $name }}-headless
  {{- /* The first server cannot become ready alone. Updates still go one pod at a time. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" $part | nindent 6 }}
  template:
    metadata:
      {{- include "segue.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "segue.podSpec" $part | nindent 6 }}
      {{- include "segue.spread" $part | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: nats
          image: {{ quote $nats.image }}
          {{- include "segue.container" $part | nindent 10 }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- $routes := list }}
            {{- range $prefix, $source := dict "" $secret "OTHER_" .Values.nats.auth.alsoAccept }}
            {{- if $source }}
            {{- /* NATS parses a variable as configuration, where a bare password such as 2k9x is a bad number. */}}
            {{- range $variable, $key := dict "USER" "user" "PASSWORD" "password" "ROUTE_PASSWORD" "route-password" }}
            {{- include "segue.secretEnv" (list (print "NATS_" $prefix $variable) $source $key) | nindent 12 }}
            - {name: QUOTED_{{ $prefix }}{{ $variable }}, value: "'$(NATS_{{ $prefix }}{{ $variable }})'"}
            {{- end }}
            {{- /* A server accepts one route password only. While that changes, it offers its peers both. */}}
            {{- $login := printf "route:$(NATS_%sROUTE_PASSWORD)@" $prefix }}
            {{- $routes = include "segue.nats.urls" (dict "root" $ "port" 6222 "login" $login) | splitList "," | concat $routes }}
            {{- end }}
            {{- end }}
            - name: ROUTES
              value: {{ toJson $routes | squote }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          {{- /* Lame duck mode passes on the leadership of streams, which saves an election. */}}
          lifecycle:
            preStop:
              exec:
                command: [nats-server, --signal, ldm=/tmp/nats.pid]
          {{- /* The full check holds a rollout until this server's streams have caught up. */}}
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            {{- toYaml ($nats.resources | default dict) | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $nats.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $nats.storage }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" $part | nindent 6 }}
{{- end }}
