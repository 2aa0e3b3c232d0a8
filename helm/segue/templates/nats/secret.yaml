{{- $auth := .Values.nats.auth }}
{{- if and (not .Values.nats.url) (or (not $auth.existingSecret) (eq (toString $auth.alsoAccept) (include "segue.nats.name" .))) }}
{{- /* An upgrade keeps the passwords: running pods hold them. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "segue.nats.name" .)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "segue.metadata" (dict "root" . "component" "nats") | nindent 2 }}
data:
  user: {{ b64enc "segue" }}
  {{- range list "password" "route-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
{{- end }}
