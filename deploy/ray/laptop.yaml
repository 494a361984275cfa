# One machine with no GPU. It also runs with no cluster: twinpool serve --config FILE
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
prefill: 1
decode: 1
kv-cache-tokens: 8192
