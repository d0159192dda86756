{{- $data := dict }}
{{- range .Values.secrets }}
{{- if and .value (not .existingSecret) }}
{{- $_ := set $data .key (.value | toString | b64enc) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" . | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
