{{- range $name, $pool := include "segue.pools" . | fromYaml }}
{{- $part := dict "root" $ "component" "worker" "pool" $name "settings" $pool }}
{{- $options := $pool.engineOptions }}
{{- $checksums := dict }}
{{- with $options }}
{{- $_ := set $checksums "checksum/engine-options" (toYaml . | sha256sum) }}
{{- end }}
{{- with $pool.chatTemplate }}
{{- $_ := set $checksums "checksum/chat-template" (sha256sum .) }}
{{- end }}
{{- $hasFiles := or $options $pool.chatTemplate }}
{{- if $hasFiles }}
{{- $_ := set $part "annotations" $checksums }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
data:
  {{- with $options }}
  options.yaml: |
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $pool.chatTemplate }}
  chat-template.jinja: {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $pool.surge }}
      maxUnavailable: {{ ternary 0 1 $pool.surge }}
  {{- /* The extra time is for a new node and the image. */}}
  progressDeadlineSeconds: {{ add $pool.startupTimeout 900 }}
  selector:
    matchLabels:
      {{- include "segue.selectorLabels" $part | nindent 6 }}
  template:
    metadata:
      {{- include "segue.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "segue.podSpec" $part | nindent 6 }}
      {{- include "segue.spread" $part | nindent 6 }}
      {{- /* After its drain, a worker gives the engine 2 s to close. */}}
      terminationGracePeriodSeconds: {{ add (ceil $pool.drainTimeout) 3 }}
      containers:
        - name: worker
          image: {{ include "segue.workerImage" $part | quote }}
          {{- include "segue.container" $part | nindent 10 }}
          args:
            - worker
            - {{ print "--model=" $pool.model | quote }}
            - {{ print "--served-model-name=" $pool.servedModelName | quote }}
            {{- range $pool.aliases }}
            - {{ print "--served-model-name=" . | quote }}
            {{- end }}
            - --engine={{ $pool.engine }}
            - --role={{ $pool.role }}
            {{- with $pool.maxConcurrency }}
            - --max-concurrency={{ toJson . }}
            {{- end }}
            {{- if $pool.batchInvariant }}
            - --batch-invariant
            {{- end }}
            - --stall-timeout={{ toJson $pool.stallTimeout }}
            {{- if eq ($pool.placement | default "cache") "any" }}
            - --placement=any
            {{- end }}
            {{- if eq (toString $pool.resumeAcrossRevisions) "false" }}
            - --no-resume-across-revisions
            {{- end }}
            {{- if gt (int $.Values.streams.journalShards) 1 }}
            - --journal-shards={{ $.Values.streams.journalShards }}
            {{- end }}
            {{- with $pool.standbyTokens }}
            - --standby-tokens={{ toJson . }}
            {{- end }}
            {{- if ne ($pool.runner | default "auto") "auto" }}
            - --runner={{ $pool.runner }}
            {{- end }}
            {{- range $adapter, $source := $pool.loraModules }}
            - {{ printf "--lora-modules=%s=%s" $adapter $source | quote }}
            {{- end }}
            {{- if $pool.enableLora }}
            - --enable-lora
            {{- end }}
            {{- with $pool.maxLoras }}
            - --max-loras={{ . }}
            {{- end }}
            {{- with $pool.maxLoraRank }}
            - --max-lora-rank={{ . }}
            {{- end }}
            {{- with $pool.revision }}
            - {{ print "--revision=" . | quote }}
            {{- end }}
            {{- with $pool.maxModelLen }}
            - --max-model-len={{ toJson . }}
            {{- end }}
            {{- with $pool.toolCallParser }}
            - --tool-call-parser={{ . }}
            {{- end }}
            {{- with $pool.reasoningParser }}
            - --reasoning-parser={{ . }}
            {{- end }}
            {{- if eq ($pool.generationConfig | default "auto") "none" }}
            - --generation-config=none
            {{- end }}
            {{- if $pool.chatTemplate }}
            - --chat-template=/etc/segue/engine/chat-template.jinja
            {{- end }}
            {{- if $options }}
            - --engine-options=/etc/segue/engine/options.yaml
            {{- end }}
            {{- $divided := pick ($options | default dict) "tensor_parallel_size" "pipeline_parallel_size" "context_parallel_size" "tensor-parallel-size" "pipeline-parallel-size" }}
            {{- $divided = or $divided (join " " $pool.extraArgs | regexMatch "(^| )(--(tensor|pipeline)[-_]parallel[-_]size|-[tp]p)[ =]") }}
            {{- if and (has $pool.engine (list "tensorrt-llm" "vllm")) $pool.gpus (not $divided) }}
            - --tensor-parallel-size={{ $pool.gpus }}
            {{- end }}
            {{- include "segue.args" $part | nindent 12 }}
          env:
            {{- $own := $pool.env | default dict }}
            {{- /* Engines compile kernels into the home folder, and the root file system is read-only. */}}
            {{- range $variable, $folder := dict "HOME" "/tmp" "HF_HOME" "/models" }}
            {{- if not (hasKey $own $variable) }}
            - {name: {{ $variable }}, value: {{ $folder }}}
            {{- end }}
            {{- end }}
            {{- if and (eq $pool.engine "transformers") (not (hasKey $own "SEGUE_THREADS")) }}
            {{- /* Otherwise torch starts a thread for every core of the node. */}}
            - name: SEGUE_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu, divisor: "1"}
            {{- end }}
            {{- if and (eq $pool.engine "vllm") (include "segue.hasTransport" $pool) }}
            {{- /* Where an engine in another pod finds the KV connector. */}}
            {{- range $variable := list "VLLM_HOST_IP" "VLLM_NIXL_SIDE_CHANNEL_HOST" }}
            {{- if not (hasKey $own $variable) }}
            - name: {{ $variable }}
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- with $pool.huggingFaceToken.existingSecret }}
            {{- include "segue.secretEnv" (list "HF_TOKEN" . $pool.huggingFaceToken.key) | nindent 12 }}
            {{- end }}
            {{- include "segue.env" $part | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          {{- /* On /readyz, so that liveness is not judged while loading keeps the interpreter busy. */}}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ divf $pool.startupTimeout 2 | ceil | int }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- /* Slower than the worker's own watchdog, which logs where it was stuck. */}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ add (divf $pool.stallTimeout 10 | ceil) 2 }}
          resources:
            {{- include "segue.workerResources" $pool | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
            {{- if $hasFiles }}
            - {name: engine, mountPath: /etc/segue/engine, readOnly: true}
            {{- end }}
            {{- include "segue.volumeMounts" $part | nindent 12 }}
      volumes:
        - name: models
          {{- with $pool.modelCache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory | default (printf "%dGi" (max 1 (mul 4 $pool.gpus))) }}}
        {{- if $hasFiles }}
        - name: engine
          configMap: {name: {{ include "segue.name" $part }}}
        {{- end }}
        {{- include "segue.volumes" $part | nindent 8 }}
---
{{ include "segue.disruptionBudget" $part }}
{{- end }}
