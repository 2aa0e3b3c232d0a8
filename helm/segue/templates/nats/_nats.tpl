{{- define "segue.nats.name" -}}
{{- include "segue.name" (dict "root" . "component" "nats") -}}
{{- end -}}

{{- define "segue.nats.secret" -}}
{{- .Values.nats.auth.existingSecret | default (ternary "" (include "segue.nats.name" .) (not (empty .Values.nats.url))) -}}
{{- end -}}

{{/* A URL for each built-in server's Service, separated by commas. Takes the `root`, a `port` and perhaps a `login`. */}}
{{- define "segue.nats.urls" -}}
{{- $name := include "segue.nats.name" .root -}}
{{- range $index := until (int .root.Values.nats.builtin.replicas) -}}
{{- if $index }},{{ end -}}
nats://{{ $.login | default "" }}{{ $name }}-{{ $index }}.{{ $.root.Release.Namespace }}.svc:{{ $.port }}
{{- end -}}
{{- end -}}

{{/* As variables and not flags, so that `kubectl exec … -- segue status` finds the fleet too. */}}
{{- define "segue.nats.clientEnv" -}}
{{- $nats := .Values.nats -}}
{{- /* Draining pods need the shared Service too, as a rollback may remove those of the single servers. */ -}}
{{- $shared := printf "nats://%s.%s.svc:4222" (include "segue.nats.name" .) .Release.Namespace -}}
- name: SEGUE_NATS
  value: {{ $nats.url | default (print (include "segue.nats.urls" (dict "root" . "port" 4222)) "," $shared) | quote }}
- name: SEGUE_NAMESPACE
  value: {{ quote .Values.fleetNamespace }}
{{- with include "segue.nats.secret" . }}
{{- if eq $nats.auth.type "password" }}
{{ include "segue.secretEnv" (list "SEGUE_NATS_USER" . "user") }}
{{ include "segue.secretEnv" (list "SEGUE_NATS_PASSWORD" . "password") }}
{{- else if eq $nats.auth.type "token" }}
{{ include "segue.secretEnv" (list "SEGUE_NATS_TOKEN" . "token") }}
{{- else if eq $nats.auth.type "nkey" }}
- {name: SEGUE_NATS_NKEY, value: /etc/segue/nats-creds/nats.nk}
{{- else }}
- {name: SEGUE_NATS_CREDS, value: /etc/segue/nats-creds/nats.creds}
{{- end }}
{{- end }}
{{- with $nats.jsDomain }}
- {name: SEGUE_NATS_JS_DOMAIN, value: {{ quote . }}}
{{- end }}
{{- if $nats.allowUnsafe }}
- {name: SEGUE_ALLOW_UNSAFE_NATS, value: "true"}
{{- end }}
{{- if $nats.tls.handshakeFirst }}
- {name: SEGUE_NATS_TLS_FIRST, value: "true"}
{{- end }}
{{- if $nats.tls.caSecret }}
- {name: SEGUE_NATS_TLS_CA, value: /etc/segue/nats-ca/ca.crt}
{{- end }}
{{- if $nats.tls.clientSecret }}
- {name: SEGUE_NATS_TLS_CERT, value: /etc/segue/nats-client/tls.crt}
- {name: SEGUE_NATS_TLS_KEY, value: /etc/segue/nats-client/tls.key}
{{- end }}
{{- end -}}

{{/* The Secrets that clients mount under /etc/segue, by folder. */}}
{{- define "segue.nats.clientSecrets" -}}
{{- if has .Values.nats.auth.type (list "creds" "nkey") }}
nats-creds: {{ quote .Values.nats.auth.existingSecret }}
{{- end }}
{{- with .Values.nats.tls.caSecret }}
nats-ca: {{ quote . }}
{{- end }}
{{- with .Values.nats.tls.clientSecret }}
nats-client: {{ quote . }}
{{- end }}
{{- end -}}

{{- define "segue.nats.config" -}}
{{- $nats := .Values.nats.builtin -}}
server_name: $POD_NAME
host: {{ quote .Values.listenAddress }}
port: 4222
http_port: 8222
pid_file: "/tmp/nats.pid"
max_payload: {{ $nats.maxPayload }}
lame_duck_grace_period: 3s
lame_duck_duration: 30s

authorization {
  users: [
    {user: $QUOTED_USER, password: $QUOTED_PASSWORD}
    {{- if .Values.nats.auth.alsoAccept }}
    {user: $QUOTED_OTHER_USER, password: $QUOTED_OTHER_PASSWORD}
    {{- end }}
  ]
}

jetstream {
  store_dir: "/data"
  max_file_store: {{ div (mul (trimSuffix "Gi" $nats.storage) 1073741824 9) 10 }}
  sync_interval: {{ quote $nats.syncInterval }}
}
{{- if gt (int $nats.replicas) 1 }}

cluster {
  name: {{ include "segue.nats.name" . | quote }}
  host: {{ quote .Values.listenAddress }}
  port: 6222
  # A pod's address dies with it. Clients know the servers by name.
  no_advertise: true
  # By default a server sends calls to a silent peer for over a minute.
  ping_interval: 2s
  ping_max: 2
  authorization {
    user: route
    password: $QUOTED_ROUTE_PASSWORD
  }
  routes: $ROUTES
}
{{- end }}
{{ $nats.extraConfig }}
{{- end -}}
