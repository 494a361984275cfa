# Nodes of 8 GPUs, each started with --labels pool=prefill or --labels pool=decode. A prefill node
# holds two groups of 4 shards. A decode node holds one group, whose 8 ranks share the experts.
model: Qwen/Qwen3-30B-A3B
device: cuda
pool-label: pool
prefill: 2
max-prefill: 6
prefill-tp-size: 4
decode: 1
max-decode: 3
decode-dp-size: 8
disaggregate: always
max-model-len: 32768
host: 0.0.0.0  # needs TWINPOOL_API_KEY
