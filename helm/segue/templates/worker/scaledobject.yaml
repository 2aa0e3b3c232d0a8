{{- range $name, $pool := include "segue.pools" . | fromYaml }}
{{- $part := dict "root" $ "component" "worker" "pool" $name "settings" $pool }}
{{- $scaling := $pool.autoscaling }}
{{- $auth := $.Values.monitoring.prometheusAuth }}
{{- if $scaling.enabled }}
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
        query: {{ $scaling.query | default (include "segue.demandQuery" $part) | quote }}
        threshold: {{ mulf $pool.maxConcurrency $scaling.targetUtilization | toJson | quote }}
        {{- /* With no router reporting, demand is unknown. Reading that as 0 would remove busy workers. */}}
        ignoreNullValues: "false"
        {{- if $auth.name }}
        authModes: {{ quote $auth.modes }}
      authenticationRef:
        name: {{ quote $auth.name }}
        {{- end }}
{{- end }}
{{- end }}
