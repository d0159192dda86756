{{- $name := include "baton.name" . }}
{{- $scheme := ternary "HTTPS" "HTTP" (and (not (empty .Values.tls.secretName)) .Values.tls.admin) }}
{{- /* Keys are files, so that a changed Secret takes effect without a restart. */}}
{{- $keyFiles := dict }}
{{- range $file, $secret := dict "api-key" .Values.secrets.apiKey "engine-key" .Values.secrets.engineKey "admin-token" .Values.secrets.adminToken }}
{{- if or $secret.value $secret.existingSecret }}
{{- $_ := set $keyFiles $file $secret }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "baton.router" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.router" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/config: {{ list .Values.config (include "baton.tables" .) .Values.secrets.shareState | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named baton would otherwise set BATON_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.deadlineSeconds 10 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "baton.router" . | nindent 14 }}
      containers:
        - name: baton
          {{- include "baton.container" . | nindent 10 }}
          args:
            - serve
            - --config=/etc/baton/baton.toml
            - --listen={{ .Values.listenHost }}:8800
            - --admin-listen={{ .Values.listenHost }}:8801
            {{- range $file, $_ := $keyFiles }}
            - --{{ $file }}-file=/etc/baton/{{ $file }}
            {{- end }}
          env:
            {{- with .Values.secrets.shareState }}
            {{- if or .value .existingSecret }}
            - name: BATON_SHARE_STATE
              valueFrom:
                secretKeyRef: {name: {{ .existingSecret | default $name | quote }}, key: {{ .key | quote }}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: inference, containerPort: 8800}
            - {name: admin, containerPort: 8801}
          startupProbe:
            httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: files, mountPath: /etc/baton, readOnly: true}
      volumes:
        - name: files
          projected:
            sources:
              - configMap: {name: {{ $name }}}
              {{- range $file, $secret := $keyFiles }}
              - secret:
                  name: {{ $secret.existingSecret | default $name | quote }}
                  items: [{key: {{ $secret.key | quote }}, path: {{ $file }}}]
              {{- end }}
              {{- with .Values.tls.secretName }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- end }}
              {{- with .Values.tls.engineCaSecretName }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: ca.crt, path: engine-ca.crt}]
              {{- end }}
