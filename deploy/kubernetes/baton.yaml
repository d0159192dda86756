# Baton without Helm: kubectl apply -f deploy/kubernetes/
# It routes to the Pods of its namespace that have a baton/role label.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: baton
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: baton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: baton}
subjects:
  - {kind: ServiceAccount, name: baton}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  baton.toml: |
    [kubernetes]
    role_label = "baton/role"

    [shutdown]
    delay = "5s"
    deadline = "10m"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: baton}
  template:
    metadata:
      labels: {app.kubernetes.io/name: baton}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8801"}
    spec:
      serviceAccountName: baton
      # The Services below would otherwise set BATON_* variables.
      enableServiceLinks: false
      # Longer than the shutdown's delay and deadline together.
      terminationGracePeriodSeconds: 615
      containers:
        - name: baton
          image: baton:0.1.0
          args: [serve, --config, /etc/baton/baton.toml]
          ports:
            - {name: inference, containerPort: 8800}
            - {name: admin, containerPort: 8801}
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/baton, readOnly: true}
      volumes:
        - name: config
          configMap: {name: baton}
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app.kubernetes.io/name: baton}
  ports:
    - {name: inference, port: 8800, targetPort: inference}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-admin
spec:
  # Metrics and the admin API matter most while no engine is up.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: baton}
  ports:
    - {name: admin, port: 8801, targetPort: admin}
