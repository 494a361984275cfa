# Four groups of two GPUs. Groups of one size can change pool as the load shifts.
model: Qwen/Qwen3-32B
device: cuda
prefill: 1
decode: 3
tp-size: 2
max-model-len: 32768
host: 0.0.0.0  # needs TWINPOOL_API_KEY
