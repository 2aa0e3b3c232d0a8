{{- /* Mistakes that span several values, and so escape values.schema.json. */ -}}
{{- $nats := .Values.nats -}}
{{- if $nats.url -}}
  {{- if and (ne $nats.auth.type "password") (not $nats.auth.existingSecret) -}}
    {{- fail (printf "nats.auth.type is %s, so nats.auth.existingSecret must name a Secret" $nats.auth.type) -}}
  {{- end -}}
  {{- if contains "@" $nats.url -}}
    {{- fail "nats.url would show its credentials in every pod's spec: put them in nats.auth.existingSecret" -}}
  {{- end -}}
  {{- if $nats.auth.alsoAccept -}}
    {{- fail "nats.auth.alsoAccept is for the built-in NATS: have your own servers accept both logins" -}}
  {{- end -}}
{{- else -}}
  {{- with $nats.auth.alsoAccept -}}
    {{- $own := include "segue.nats.secret" $ -}}
    {{- $user := ((lookup "v1" "Secret" $.Release.Namespace .).data).user | default "" -}}
    {{- $ownUser := ((lookup "v1" "Secret" $.Release.Namespace $own).data).user | default "" -}}
    {{- if or (eq . $own) (and $user (eq $user $ownUser)) -}}
      {{- fail (printf "nats.auth.alsoAccept must name a Secret with another `user` than %s has, as NATS keeps one password for each" $own) -}}
    {{- end -}}
  {{- end -}}
  {{- if or (ne $nats.auth.type "password") $nats.tls.caSecret $nats.tls.clientSecret $nats.tls.handshakeFirst -}}
    {{- fail "the built-in NATS takes a password and no TLS: set nats.url to use your own" -}}
  {{- end -}}
  {{- if gt (int .Values.streams.replicas) (int $nats.builtin.replicas) -}}
    {{- fail "streams.replicas is more than nats.builtin.replicas" -}}
  {{- end -}}
{{- end -}}

{{- $published := include "segue.router.needsKeys" . -}}
{{- if and $published (not .Values.router.apiKeys.existingSecret) (not (.Values.router.tenants).existingSecret) -}}
  {{- fail (printf "%s would publish an API that needs no key: set router.apiKeys.existingSecret or router.tenants.existingSecret, or router.allowAnonymous: true if something else guards it" $published) -}}
{{- end -}}

{{- if and (.Values.httpRoute).enabled (not .Values.httpRoute.parentRefs) -}}
  {{- fail "httpRoute.parentRefs must name a Gateway" -}}
{{- end -}}

{{- $pools := include "segue.pools" . | fromYaml -}}
{{- $queues := dict -}}
{{- range $name, $pool := $pools -}}
  {{- $model := $pool.servedModelName -}}
  {{- $queue := regexReplaceAll "[^A-Za-z0-9_-]" $model "_" -}}
  {{- if ne (get $queues $queue | default $model) $model -}}
    {{- fail (printf "pool %s: the models %s and %s would share one queue: change a servedModelName" $name $model (get $queues $queue)) -}}
  {{- end -}}
  {{- $_ := set $queues $queue $model -}}

  {{- $onGpus := has $pool.engine (list "tensorrt-llm" "vllm") -}}
  {{- if and $onGpus (not $pool.gpus) -}}
    {{- fail (printf "pool %s: the %s engine needs gpus of 1 or more" $name $pool.engine) -}}
  {{- end -}}
  {{- if and $pool.engineOptions (not $onGpus) -}}
    {{- fail (printf "pool %s: engineOptions are for tensorrt-llm and vllm; give other engines their flags in extraArgs" $name) -}}
  {{- end -}}
  {{- if and $pool.batchInvariant (ne $pool.engine "vllm") -}}
    {{- fail (printf "pool %s: batchInvariant is for vllm, and a %s worker would not start with it" $name $pool.engine) -}}
  {{- end -}}

  {{- if and (include "segue.hasTransport" $pool) (not $.Values.networkPolicy.enabled) -}}
    {{- fail (printf "pool %s: its engine would hand KV caches to anyone, as that transport has no login: set networkPolicy.enabled" $name) -}}
  {{- end -}}

  {{- if and $pool.standbyTokens (or (eq (toString $pool.placement) "any") (and $onGpus (not (include "segue.hasTransport" $pool)))) -}}
    {{- fail (printf "pool %s: standbyTokens needs placement: cache and, on GPUs, a transport in engineOptions" $name) -}}
  {{- end -}}

  {{- if $pool.autoscaling.enabled -}}
    {{- if not $.Values.monitoring.prometheusUrl -}}
      {{- fail (printf "pool %s: autoscaling needs monitoring.prometheusUrl" $name) -}}
    {{- end -}}
    {{- if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) -}}
      {{- fail (printf "pool %s: autoscaling.minReplicas is more than maxReplicas" $name) -}}
    {{- end -}}
  {{- end -}}

  {{- /* On a shared NATS, another release may have the other half. */ -}}
  {{- $complete := or (eq $pool.role "both") $nats.url -}}
  {{- range $pools -}}
    {{- $complete = or $complete (and (eq .servedModelName $model) (ne .role $pool.role)) -}}
  {{- end -}}
  {{- if not $complete -}}
    {{- fail (printf "pool %s: %s has only %s workers: add a pool with the other role" $name $model $pool.role) -}}
  {{- end -}}
{{- end -}}

{{- $served := include "segue.models" . | splitList "," -}}
{{- $routes := include "segue.routes" . | fromJson -}}
{{- range $name, $shares := $routes -}}
  {{- $queue := regexReplaceAll "[^A-Za-z0-9_-]" $name "_" -}}
  {{- if ne (get $queues $queue | default $name) $name -}}
    {{- fail (printf "the names %s and %s would share one queue: change one" $name (get $queues $queue)) -}}
  {{- end -}}
  {{- $_ := set $queues $queue $name -}}
  {{- $total := 0.0 -}}
  {{- range $model, $share := $shares -}}
    {{- $total = addf $total $share -}}
    {{- if not (or (has $model $served) $nats.url) -}}
      {{- fail (printf "routes.%s: no pool has the servedModelName %s" $name $model) -}}
    {{- end -}}
  {{- end -}}
  {{- if not $total -}}
    {{- fail (printf "routes.%s needs a share above 0" $name) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $pool := $pools -}}
  {{- range $pool.aliases -}}
    {{- $disputed := or (and (has . $served) (ne . $pool.servedModelName)) (not (hasKey (get $routes .) $pool.servedModelName)) -}}
    {{- if and $disputed (not (hasKey ($.Values.routes | default dict) .)) -}}
      {{- fail (printf "pool %s: %s is also a name of another model: give their shares under routes" $name .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
