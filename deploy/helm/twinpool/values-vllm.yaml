# vLLM in GPU pods, from deploy/docker/Dockerfile.vllm: two prefill pods of 2 GPUs, and one or two
# decode pods of 4.
model: Qwen/Qwen3-32B
engine: vllm
device: cuda
shmSize: 16Gi
options:
  max-model-len: 32768
  engine-args: --kv-cache-dtype fp8
prefill:
  groups: 2
  tpSize: 2
  cpusPerShard: 4
  memoryGiPerShard: 32
  tolerations: &gpu-nodes
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
decode:
  groups: 1
  maxGroups: 2
  tpSize: 4
  cpusPerShard: 4
  memoryGiPerShard: 32
  tolerations: *gpu-nodes
