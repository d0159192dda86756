{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "baton.release" . | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if and .Values.tls.secretName .Values.tls.admin }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
