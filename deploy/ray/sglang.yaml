# SGLang on one node of 8 GPUs.
model: Qwen/Qwen3-32B
engine: sglang
engine-python: /opt/sglang/bin/python
device: cuda
prefill: 2
decode: 2
tp-size: 2
max-model-len: 32768
host: 0.0.0.0  # needs TWINPOOL_API_KEY
