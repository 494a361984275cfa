# One node of 8 GPUs, with both pools in one pod so that KV stays off the network.
model: Qwen/Qwen3-8B
device: cuda
shmSize: 16Gi
prefill:
  groups: 3
  cpusPerShard: 4
  memoryGiPerShard: 32
decode:
  groups: 5
  cpusPerShard: 4
  memoryGiPerShard: 32
sharedPod:
  enabled: true
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
