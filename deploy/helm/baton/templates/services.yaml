apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.router" . | nindent 4 }}
  ports:
    - {name: inference, port: {{ int .Values.service.port }}, targetPort: inference}
---
# Apart, so that exposing inference never exposes the admin API.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  # Metrics and the admin API matter most while no engine is up.
  publishNotReadyAddresses: true
  selector: {{- include "baton.router" . | nindent 4 }}
  ports:
    - {name: admin, port: {{ int .Values.service.adminPort }}, targetPort: admin}
