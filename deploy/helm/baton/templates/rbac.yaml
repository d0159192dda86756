apiVersion: v1
kind: ServiceAccount
metadata: {{- include "baton.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ include "baton.engineNamespace" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- with .Values.discovery.inferencePool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  {{- end }}
  {{- $patchesPods := false }}
  {{- range .Values.pools.workloads }}
  {{- $kind := splitList "/" . | first | lower }}
  {{- $patchesPods = or $patchesPods (eq $kind "deployment") }}
  - apiGroups: [{{ eq $kind "leaderworkerset" | ternary "leaderworkerset.x-k8s.io" "apps" }}]
    resources: [{{ $kind }}s/scale]
    resourceNames: [{{ splitList "/" . | last | quote }}]
    verbs: [get, patch]
  {{- end }}
  {{- if .Values.pools.workloads }}
  - apiGroups: [""]
    resources: [pods, pods/log]
    verbs: [get]
  {{- end }}
  {{- if $patchesPods }}
  # To mark the drained Pod as the one that its Deployment removes.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ include "baton.engineNamespace" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "baton.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "baton.name" . }}
    namespace: {{ .Release.Namespace | quote }}
