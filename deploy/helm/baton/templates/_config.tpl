{{/* The tables that the chart writes. Baton reads them only at start-up. */}}
{{- define "baton.tables" -}}
[kubernetes]
namespace = {{ include "baton.engineNamespace" . }}
{{- with .Values.discovery }}
selector = {{ .selector | default "" | quote }}
role_label = {{ .roleLabel | quote }}
group_label = {{ .groupLabel | quote }}
{{- range $value, $role := .roles }}
roles.{{ $value | quote }} = {{ $role | quote }}
{{- end }}
{{- with .inferencePool }}
inference_pool = {{ quote . }}
{{- end }}
{{- with .port }}
port = {{ int . }}
{{- end }}
{{- end }}

[shutdown]
delay = "{{ int .Values.shutdown.delaySeconds }}s"
deadline = "{{ int .Values.shutdown.deadlineSeconds }}s"

[tls]
{{- if .Values.tls.secretName }}
cert_file = "/etc/baton/tls.crt"
key_file = "/etc/baton/tls.key"
admin = {{ .Values.tls.admin }}
{{- end }}
{{- if .Values.tls.engineCaSecretName }}
engine_ca_file = "/etc/baton/engine-ca.crt"
{{- end }}
{{- end -}}
