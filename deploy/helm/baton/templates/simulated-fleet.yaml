{{- if .Values.simulatedFleet.enabled }}
{{- range $role, $replicas := .Values.simulatedFleet.replicas }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" $ }}-sim-{{ $role }}
  namespace: {{ include "baton.engineNamespace" $ }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  replicas: {{ int $replicas }}
  selector:
    matchLabels:
      {{- include "baton.release" $ | nindent 6 }}
      app.kubernetes.io/component: sim-{{ $role }}
  template:
    metadata:
      labels:
        {{- include "baton.release" $ | nindent 8 }}
        app.kubernetes.io/component: sim-{{ $role }}
        {{ $.Values.discovery.roleLabel }}: {{ $role }}
      annotations:
        baton/port: "8000"
        baton/protocol: {{ $.Values.simulatedFleet.protocol }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      containers:
        - name: sim
          {{- include "baton.container" $ | nindent 10 }}
          args:
            - sim
            - --role={{ $role }}
            - --protocol={{ $.Values.simulatedFleet.protocol }}
            - --listen={{ $.Values.listenHost }}:8000
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 64Mi}
{{- end }}
{{- end }}
