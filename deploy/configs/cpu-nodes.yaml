# Two or more nodes without GPUs:  baton up -c deploy/configs/cpu-nodes.yaml --address auto
# It listens on every interface, so requests need a key: set BATON_API_KEY first, or Baton makes one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hostname: 0.0.0.0
port: 8000

device: cpu
max_model_len: 4096
kv_memory_fraction: 0.15  # of the free memory

context_servers:
  num_instances: 1
generation_servers:
  num_instances: 1
