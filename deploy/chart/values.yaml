# Required: a Hugging Face id, or a folder in one of the volumes.
model: ""

image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any other flag of `doraserve serve`, without its dashes. A list repeats the flag.
# For example: {max-model-len: 8192, adapter-memory: 4GiB, merge: [support-de]}
settings: {}

# More than one needs store.shared.
replicas: 1

gpu:
  # One for each replica. False serves on the CPU.
  enabled: true
  resource: nvidia.com/gpu

# The server sizes its adapter tiers by the memory limit, and its threads by a CPU limit.
resources:
  requests:
    cpu: 2
    memory: 16Gi
  limits:
    memory: 16Gi

# Secrets in the release's namespace.
adminToken:
  # Empty makes a Secret with a random token, which upgrades keep.
  secret: ""
  key: token
apiKey:
  # Empty leaves generation open to all who can reach the pods.
  secret: ""
  key: token
hubToken:
  secret: ""
  key: token

# Where admin loads are kept. The chart's own claim stays when the release is uninstalled.
store:
  # False keeps them only as long as the pod.
  persistent: true
  # True if pods on several nodes can write the volume at once (ReadWriteMany, with flock).
  shared: false
  existingClaim: ""
  # Empty means the cluster's default.
  storageClass: ""
  size: 20Gi

# A volume source for the Hugging Face cache, such as {persistentVolumeClaim: {claimName: models}}.
# Empty means that each new pod downloads the model.
modelCache: {}

# A volume source for --adapter-dir, mounted read-only. Empty means none.
adapterDir: {}

# How long the download, the load and the warm-up may take before the pod is restarted.
startupSeconds: 1800

drain:
  # From the pod's deletion to SIGTERM. It must outlast the removal of the pod from every proxy.
  preStopSeconds: 15
  # From SIGTERM, for the calls that were accepted.
  timeoutSeconds: 60

# With a shared store. A surge needs a spare GPU; without one, swap the two numbers.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000
  annotations: {}

networkPolicy:
  enabled: false
  # Who may call. The default is the release's namespace; add your gateway's and Prometheus'.
  from:
    - podSelector: {}
  # Egress rules. Empty leaves egress open.
  egress: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap labelled grafana_dashboard.
  dashboard: false
  interval: 15s
  # Labels by which your Prometheus selects monitors and rules.
  labels: {}

# Needs KEDA, and a Prometheus that scrapes the pods. It takes the place of `replicas`.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 8
  # Keeps busy replicas once their queues are empty. Set it below --max-running.
  runningPerReplica: 32
  scaleDownSeconds: 600

# An InferencePool and an HTTPRoute. Needs a Gateway, and an endpoint picker for this pool.
gateway:
  enabled: false
  # For example: [{name: inference-gateway}]
  parentRefs: []
  hostnames: []
  endpointPicker:
    service: ""
    port: 9002
    failureMode: FailOpen

# A null drops one of these, for platforms that choose the user themselves.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch

# Passed to the pod as they are.
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
pod:
  affinity: {}
  nodeSelector: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  tolerations: []
  topologySpreadConstraints: []
