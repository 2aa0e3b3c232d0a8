{{- $router := .Values.router }}
{{- $tenants := and (not $router.apiKeys.existingSecret) ($router.tenants).existingSecret }}
{{- $part := dict "root" . "component" "test" "settings" (pick $router "nodeSelector" "tolerations") -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "segue.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: test
    {{- /* `helm uninstall` leaves a hook's pod, so it goes when the test ends, and Helm prints its log first. */}}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  {{- include "segue.podSpec" $part | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "segue.routerImage" . | quote }}
      {{- include "segue.container" $part | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/ask_each_model.py" | trim | nindent 10 }}
      env:
        - name: BASE_URL
          value: http://{{ include "segue.fullname" . }}-router.{{ .Release.Namespace }}.svc:{{ $router.service.port }}/v1
        - name: MODELS
          value: {{ include "segue.models" . | quote }}
        {{- with $router.apiKeys.existingSecret }}
        {{- include "segue.secretEnv" (list "API_KEYS" . $router.apiKeys.key) | nindent 8 }}
        {{- end }}
        {{- if $tenants }}
        - name: TENANTS_FILE
          value: {{ print "/etc/segue/tenants/" ($router.tenants.key | default "tenants.yaml") | quote }}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
  {{- with $tenants }}
      volumeMounts:
        - {name: tenants, mountPath: /etc/segue/tenants, readOnly: true}
  volumes:
    - {name: tenants, secret: {secretName: {{ quote . }}}}
  {{- end }}
