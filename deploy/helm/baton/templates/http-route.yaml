{{- if .Values.httpRoute.enabled }}
{{- if not .Values.httpRoute.parentRefs }}
{{- fail "httpRoute.parentRefs must name a Gateway, as in [{name: edge}]" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.httpRoute.annotations }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches: {{ toJson .Values.httpRoute.matches }}
      {{- with .Values.httpRoute.filters }}
      filters: {{ toJson . }}
      {{- end }}
      {{- with .Values.httpRoute.timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
      backendRefs:
        - {name: {{ include "baton.name" . }}, port: {{ int .Values.service.port }}}
{{- end }}
