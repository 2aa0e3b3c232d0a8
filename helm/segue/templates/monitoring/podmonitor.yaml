{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "segue.metadata" (dict "root" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" (dict "root" .) | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [router, worker]}
  podMetricsEndpoints:
    {{- range $component, $port := dict "router" "metrics" "worker" "http" }}
    - port: {{ $port }}
      interval: {{ $monitor.interval }}s
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: {{ $component }}}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], targetLabel: fleet}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_segue_pool], targetLabel: worker_pool}
    {{- end }}
{{- end }}
