image:
  # Build it from deploy/Dockerfile, and push it where your nodes can pull.
  repository: baton
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# With more than one, set secrets.shareState too.
replicas: 1

# Which Pods are engines.
discovery:
  # The release's namespace when empty.
  namespace: ""
  # The name of an InferencePool there. Its Pods are engines, and hybrids unless they carry roleLabel.
  inferencePool: ""
  # Narrows the Pods that carry roleLabel, or those of the pool, as in "app=llama,track!=canary".
  selector: ""
  roleLabel: baton/role
  # Values of roleLabel that are not a role's name, as in {engine: hybrid}.
  roles: {}
  groupLabel: baton/group
  # For Pods without a baton/port annotation. When null: the pool's ports, or the port named http, or else 8000.
  port: null

# More of baton.toml. The chart writes the [kubernetes], [shutdown] and [tls] tables itself.
config: ""

# Give each as a value, or as the name of a Secret that has it under `key`.
secrets:
  # Clients' keys, one a line. Without any, every client is served.
  apiKey: {value: "", existingSecret: "", key: api-key}
  # Sent to the engines.
  engineKey: {value: "", existingSecret: "", key: engine-key}
  # Without it, the admin API refuses changes.
  adminToken: {value: "", existingSecret: "", key: admin-token}
  # The URL of Redis or Valkey, as in redis://:password@valkey:6379.
  shareState: {value: "", existingSecret: "", key: share-state}

tls:
  # A kubernetes.io/tls Secret for the inference listener.
  secretName: ""
  # Whether the admin listener uses it too.
  admin: false
  # A Secret whose ca.crt signs the engines' certificates.
  engineCaSecretName: ""

shutdown:
  # How long a terminating replica still accepts requests, while Services catch up.
  delaySeconds: 5
  # How long its streams may then go on. The Pod's grace period follows from both.
  deadlineSeconds: 600

# "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0

service:
  type: ClusterIP
  port: 8800
  adminPort: 8801
  annotations: {}

# Puts the inference Service behind a Gateway. Needs the Gateway API's CRDs.
httpRoute:
  enabled: false
  # Such as [{name: edge, namespace: gateways}].
  parentRefs: []
  hostnames: []
  matches:
    - path: {type: PathPrefix, value: /}
  filters: []
  # 0s lifts the gateway's limit on a whole request, which would cut long streams.
  timeouts: {request: 0s}
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}

# Lets Baton scale these workloads and read their Pods' logs, for [[pools]] in `config`.
pools:
  # As in the pools' `workload`, such as [deployment/decode, statefulset/prefill].
  workloads: []

# Instead of pools: ScaledObjects that follow baton_suggested_instances. Needs KEDA, and serviceMonitor.
keda:
  prometheusUrl: ""
  # Such as [{kind: Deployment, name: decode, model: coder, role: decode, min: 1, max: 8}].
  targets: []

# Simulated engines, to try the chart without GPUs.
simulatedFleet:
  enabled: false
  protocol: vllm-nixl
  replicas: {prefill: 2, decode: 2}

resources:
  requests: {cpu: 500m, memory: 256Mi}

securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

extraEnv: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
