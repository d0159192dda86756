{{/* Short enough for the longest suffix, "-sim-prefill". */}}
{{- define "baton.name" -}}
{{- ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 51 | trimSuffix "-" -}}
{{- end -}}

{{- define "baton.release" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "baton.router" -}}
{{ include "baton.release" . }}
app.kubernetes.io/component: router
{{- end -}}

{{- define "baton.labels" -}}
{{ include "baton.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "baton.metadata" -}}
name: {{ include "baton.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "baton.labels" . | nindent 2 }}
{{- end -}}

{{- define "baton.engineNamespace" -}}
{{ .Values.discovery.namespace | default .Release.Namespace | quote }}
{{- end -}}

{{- define "baton.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- end -}}
