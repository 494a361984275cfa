# A name on the Hugging Face hub, or a folder under /cache, which is the model cache.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# cpu or cuda. With cuda, each group gets dpSize x tpSize GPUs.
device: cpu
gpuResource: nvidia.com/gpu
# twinpool, vllm or sglang. Each has an image of its own. Give vLLM's or SGLang's flags as
# options.engine-args, options.prefill-engine-args and options.decode-engine-args.
engine: twinpool
# Any other option of `twinpool serve`, such as {max-model-len: 8192, max-num-seqs: 128}.
# Helm refuses one that the command does not know.
options: {}

image:
  repository: twinpool
  tag: ""  # by default, the chart's appVersion and the device, as in 0.2.0-cpu, or the engine
  pullPolicy: IfNotPresent
  pullSecrets: []  # names
  rayVersion: 2.61.0  # of the Ray in the image

# Each group is one pod, with dpSize x tpSize shards. maxGroups turns on autoscaling for its pool.
prefill:
  groups: 1  # with 0, the decode groups do both phases
  maxGroups: 0
  dpSize: 1
  tpSize: 1
  cpusPerShard: 2
  memoryGiPerShard: 4  # on CPUs, the KV pool is sized to fit in it
  extraResources: {}  # for each pod, such as {rdma/hca: 1}, whose nodes need unlimited memlock
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
decode:
  groups: 1
  maxGroups: 0
  dpSize: 1
  tpSize: 1
  cpusPerShard: 2
  memoryGiPerShard: 4
  extraResources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Puts every group of both pools in one pod, where KV moves through memory. These settings then
# take the place of the pools' own.
sharedPod:
  enabled: false
  extraResources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Ray's head and the router. No rank runs here. With options.routers, add a CPU for each.
head:
  cpus: 2
  memoryGi: 4
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# How long a pod whose group has been removed stays, in case load returns.
idlePodSeconds: 60
# How often a cluster that has failed is replaced, over the life of one release.
restarts: 1000
# How long a start may take, with new nodes, images and downloads. One that has failed is retried
# only after this long.
startSeconds: 3600

shmSize: 2Gi  # of /dev/shm; what is used counts as the pod's memory
# Mounted at /cache. By default it lasts as long as its pod. Set at most one of these.
modelCache:
  existingClaim: ""  # ReadWriteMany, unless every pod is on one node
  hostPath: ""  # writable by user 1000

secrets:
  # A Secret with the keys api-key, admin-key, cluster-secret and, if needed, hub-token.
  existingSecret: ""
  # Otherwise the chart makes one. The first three default to random values, kept over upgrades.
  apiKey: ""
  adminKey: ""
  clusterSecret: ""
  hubToken: ""
  # A Secret with Ray's token under the key auth_token. By default, KubeRay makes one.
  rayTokenSecret: ""

env: []  # for every Ray container
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  clients: []  # peers that may call the router; by default, any
  operator:  # peers that may call Ray's dashboard
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

podMonitor:
  enabled: false
  interval: 15s
  labels: {}
