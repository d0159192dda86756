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
