# A small model on CPUs, with a decode pool that follows the load.
model: Qwen/Qwen3-0.6B
device: cpu
options:
  max-model-len: 8192
prefill:
  groups: 1
  cpusPerShard: 8
  memoryGiPerShard: 12
decode:
  groups: 1
  maxGroups: 4
  cpusPerShard: 4
  memoryGiPerShard: 12
