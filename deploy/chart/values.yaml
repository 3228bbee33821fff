# With no values, this installs one server that runs its own evaluations, on SQLite.

# No image is published. Build the Dockerfile, and push it to a registry of your own.
image:
  repository: gradsight
  tag: "" # The chart's appVersion, if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Hub ids, paths or URLs. With none, the image's baked model or else the default one is served.
models: []

# The prefixes under which a job may name its images, such as s3://datasets/pets/.
allowedUrls: []

# Further settings of the server and the workers, without GRADSIGHT_, such as RETENTION_DAYS: 30.
settings: {}

apiKeys:
  # A Secret whose entry `api-keys` is comma-separated name:secret. For autoscaling, it also needs a
  # bare secret in `autoscaler-key`. If this is empty, the chart makes one and keeps it in upgrades.
  # Name your own under `helm template` or Argo CD, which would get new keys at every rendering.
  existingSecret: ""

database:
  # A Secret that holds a postgresql:// URL. Workers need it, and so does a second server.
  existingSecret: ""
  key: url

# The data folder, with every evaluation. The chart's own claim outlasts `helm uninstall`.
persistence:
  existingClaim: ""
  storageClass: "" # The cluster's default, if empty.
  size: 20Gi
  # If empty, it is ReadWriteMany with a database and ReadWriteOnce without. A claim's mode cannot
  # change, so set ReadWriteMany from the start if you may add workers later.
  accessMode: ""

server:
  replicas: 1
  gpu: false # Whether each pod asks for one GPU. It needs an image built with TORCH=cuda.
  # torch takes as many threads as the CPU limit has cores, or without one as the node has.
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 4, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# With workers, or their autoscaling, the server keeps its device for requests.
workers:
  replicas: 0
  gpu: false
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 4, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  # KEDA, which must be installed, reads the queue's length from the server's /metrics.
  autoscaling:
    enabled: false
    minReplicas: 0
    maxReplicas: 8
    imagesPerWorker: 500 # One worker is wanted for this many waiting images.

gpuResource: nvidia.com/gpu

# How long a pod may take to download its models and measure their precision plans.
startupSeconds: 1800

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# For the servers and the workers separately.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceAccount:
  existingName: ""
  annotations: {} # Such as a cloud's role, for object storage.

# These go to the server and the workers alike: a store's credentials, HF_TOKEN, a volume of models.
env: []
envFrom: []
volumes: []
volumeMounts: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  # Otherwise every start would walk all uploads, and open them to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
