{{/* Takes the `root`, a `component`, its `own` peers among the fleet's components, and `others`, both by port. */}}
{{- define "segue.networkPolicy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "segue.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "segue.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $components := .own }}
    - from:
        {{- range $components }}
        - podSelector:
            matchLabels:
              {{- include "segue.selectorLabels" (dict "root" $.root "component" .) | nindent 14 }}
        {{- end }}
      {{- if ne $port "any" }}
      ports: [{port: {{ $port }}}]
      {{- end }}
    {{- end }}
    {{- range $port, $peers := .others }}
    {{- /* To Kubernetes, a rule with no peers admits everyone. */}}
    {{- if eq (toString $peers) "everyone" }}
    - ports: [{port: {{ $port }}}]
    {{- else if $peers }}
    - from: {{ toJson $peers }}
      {{- if ne $port "any" }}
      ports: [{port: {{ $port }}}]
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $scrapers := $policy.scrapers }}
{{- if and .Values.monitoring.podMonitor.enabled (not $scrapers) }}
{{- $operators := dict "app.kubernetes.io/managed-by" "prometheus-operator" }}
{{- $scrapers = list (dict "namespaceSelector" dict "podSelector" (dict "matchLabels" $operators)) }}
{{- end }}
{{- $callers := dict "8000" $policy.httpClients "9090" $scrapers }}
{{- /* A gateway or a load balancer may send from any address, and keys guard a published API. */}}
{{- if and (include "segue.router.publishedBy" .) (eq (toJson $policy.httpClients) `[{"podSelector":{}}]`) }}
{{- $_ := set $callers "8000" "everyone" }}
{{- end }}
{{- include "segue.networkPolicy" (dict "root" . "component" "router" "own" (dict "8000" (list "test")) "others" $callers) }}
{{- /* Engines send each other KV caches on ports of their own choosing. */}}
{{- include "segue.networkPolicy" (dict "root" . "component" "worker" "own" (dict "any" (list "worker")) "others" (dict "8000" $scrapers "any" $policy.otherWorkers)) }}
{{- if not .Values.nats.url }}
{{- $own := dict "4222" (list "router" "worker") "6222" (list "nats") }}
{{- include "segue.networkPolicy" (dict "root" . "component" "nats" "own" $own "others" (dict "4222" $policy.natsClients)) }}
{{- end }}
{{- end }}
