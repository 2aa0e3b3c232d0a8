{{- range $name, $pool := include "segue.pools" . | fromYaml }}
{{- $part := dict "root" $ "component" "worker" "pool" $name "settings" $pool }}
{{- $scaling := $pool.autoscaling }}
{{- $auth := $.Values.monitoring.prometheusAuth }}
{{- if $scaling.enabled }}
{{- $query := $scaling.query | default (include "segue.demandQuery" $part) }}
{{- $slots := $pool.maxConcurrency | default 32 }}
{{- if has $pool.engine (list "tensorrt-llm" "vllm") }}
{{- /*
What a GPU can run depends on the card and on the requests' lengths. So each request counts for the share of a worker
that the running ones take, on a scale where a full worker is $slots. While none runs, each counts as 1.
*/}}
{{- $slots = $pool.maxConcurrency | default 256 }}
{{- $own := printf "{%s,worker_pool=%q}" (include "segue.matchers" $) $name }}
{{- $share := printf "sum(segue_num_requests_running%s / segue_slots%s) / sum(segue_num_requests_running%s)" $own $own $own }}
{{- $query = printf "(%s) * on () group_left () ((%s * %s > 0) or vector(1))" $query (toJson $slots) $share }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "segue.name" $part }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ $scaling.scaleDownDelay }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownDelay }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ quote $query }}
        threshold: {{ mulf $slots $scaling.targetUtilization | toJson | quote }}
        {{- /* With no router reporting, demand is unknown. Reading that as 0 would remove busy workers. */}}
        ignoreNullValues: "false"
        {{- if $auth.name }}
        authModes: {{ quote $auth.modes }}
      authenticationRef:
        name: {{ quote $auth.name }}
        {{- end }}
{{- end }}
{{- end }}
