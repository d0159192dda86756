apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" . | nindent 2 }}
data:
  baton.toml: {{ printf "%s\n%s\n" (.Values.config | default "") (include "baton.tables" .) | toYaml | indent 2 | trim }}
