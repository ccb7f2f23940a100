# Two nodes with eight GPUs each:  baton up -c deploy/configs/two-nodes.yaml --address auto
# It listens on every interface, so requests need a key: set BATON_API_KEY first, or Baton makes one.
model: meta-llama/Llama-3.3-70B-Instruct  # gated: each node needs a Hugging Face token
hostname: 0.0.0.0
port: 8000
routers: 2

device: cuda
tensor_parallel_size: 4  # a role may set its own, and the answers stay the same
max_model_len: 32768
free_gpu_memory_fraction: 0.85

context_servers:
  num_instances: 1
  max_num_tokens: 8192
  router:
    type: kv_cache_aware
generation_servers:
  num_instances: 3
  max_batch_size: 256
  router:
    type: load_balancing
