{{/* Every pool's complete settings, by name. */}}
{{- define "segue.pools" -}}
{{- $pools := dict -}}
{{- range $name, $own := .Values.pools | default (dict "default" dict) -}}
{{- $pool := include "segue.overlay" (list $.Values.worker $own) | fromYaml -}}
{{- $_ := set $pool "servedModelName" ($pool.servedModelName | default $pool.model) -}}
{{- $_ := set $pools $name $pool -}}
{{- end -}}
{{- toYaml $pools -}}
{{- end -}}

{{/* The served names, separated by commas. */}}
{{- define "segue.models" -}}
{{- $names := list -}}
{{- range include "segue.pools" . | fromYaml -}}
{{- $names = append $names .servedModelName -}}
{{- end -}}
{{- uniq $names | join "," -}}
{{- end -}}

{{/* Not empty if the pool's engine listens for other engines, to hand them KV caches. The others use NATS for that. */}}
{{- define "segue.hasTransport" -}}
{{- if has .engine (list "tensorrt-llm" "vllm") -}}
{{- $named := pick (.engineOptions | default dict) "kv_transfer_config" "kv-transfer-config" "cache_transceiver_config" -}}
{{- if or $named (ne .role "both") (.extraArgs | default list | join " " | regexMatch "--kv[-_]transfer[-_]config") -}}
true
{{- end -}}
{{- end -}}
{{- end -}}

{{/* A pool's resources: its own, its GPUs, and a request for each of CPU, memory and disk that it leaves open. */}}
{{- define "segue.workerResources" -}}
{{- $resources := .resources | default dict | deepCopy -}}
{{- $gpus := int .gpus -}}
{{- $usual := dict "cpu" 1 "memory" "2Gi" -}}
{{- if $gpus -}}
{{- /* Compiled kernels go to the node's disk, and so do the weights unless a volume holds them. */ -}}
{{- $downloads := not (or .modelCache.existingClaim (hasPrefix "/" .model)) -}}
{{- $disk := add 5 (ternary (mul 30 $gpus) 0 $downloads) -}}
{{- $usual = dict "cpu" (mul 3 $gpus) "memory" (printf "%dGi" (mul 12 $gpus)) "ephemeral-storage" (printf "%dGi" $disk) -}}
{{- $_ := set $resources "limits" (merge (dict .gpuResource $gpus) ($resources.limits | default dict)) -}}
{{- end -}}
{{- $requests := $resources.requests | default dict -}}
{{- range $name, $amount := $usual -}}
{{- /* Kubernetes takes a limit as the request, and would refuse a request above it. */ -}}
{{- if not (or (hasKey $requests $name) (hasKey ($resources.limits | default dict) $name)) -}}
{{- $_ := set $requests $name $amount -}}
{{- end -}}
{{- end -}}
{{- set $resources "requests" $requests | toYaml -}}
{{- end -}}

{{/* The routes, as JSON. Aliases are among them, as a pool at zero has no worker to list those. */}}
{{- define "segue.routes" -}}
{{- $routes := deepCopy (.Values.routes | default dict) -}}
{{- range $pool := include "segue.pools" . | fromYaml -}}
{{- range $pool.aliases -}}
{{- if not (hasKey $routes .) -}}
{{- $_ := set $routes . (dict $pool.servedModelName 100) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $routes -}}
{{- end -}}

{{- define "segue.workerImage" -}}
{{- if .settings.image -}}
{{- .settings.image -}}
{{- else if eq .settings.engine "sim" -}}
{{- include "segue.routerImage" .root -}}
{{- else -}}
{{- include "segue.image" (dict "root" .root "name" (print "segue-worker-" .settings.engine)) -}}
{{- end -}}
{{- end -}}

{{/*
The requests that an autoscaled pool should hold. Every router reports the whole fleet's demand, hence `max`.
What the live workers of fixed pools can hold is taken off, so that this pool gets only the overflow.
*/}}
{{- define "segue.demandQuery" -}}
{{- $pool := .settings -}}
{{- $matchers := printf "%s,model=%q" (include "segue.matchers" .root) $pool.servedModelName -}}
{{- $query := printf "max(segue_demand_requests{%s})" $matchers -}}
{{- if ne $pool.role "both" -}}
{{- $query = printf "max(sum without (lane) (segue_lane_demand_requests{%s,pool=%q}))" $matchers $pool.role -}}
{{- end -}}
{{- $fixed := list -}}
{{- range $name, $other := include "segue.pools" .root | fromYaml -}}
{{- if and (eq $other.servedModelName $pool.servedModelName) (eq $other.role $pool.role) (not $other.autoscaling.enabled) -}}
{{- $fixed = append $fixed $name -}}
{{- end -}}
{{- end -}}
{{- if $fixed -}}
{{- $slots := printf "sum(segue_slots{%s,worker_pool=~%q})" $matchers (join "|" $fixed) -}}
{{- $query = printf "clamp_min(%s - (%s or vector(0)), 0)" $query $slots -}}
{{- end -}}
{{- $query -}}
{{- end -}}
