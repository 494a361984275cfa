# vLLM on three nodes of 8 GPUs. The decode group's 16 ranks share the experts, over two of them.
model: Qwen/Qwen3-235B-A22B-FP8
engine: vllm
engine-python: /opt/vllm/bin/python
engine-args: --enable-expert-parallel
device: cuda
prefill: 2
prefill-tp-size: 4
decode: 1
decode-dp-size: 16
max-model-len: 32768
host: 0.0.0.0  # needs TWINPOOL_API_KEY
