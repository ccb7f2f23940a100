# One machine, with a GPU for each role:  baton serve -c deploy/configs/two-gpus.yaml
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
hostname: 127.0.0.1
port: 8000

device: cuda
free_gpu_memory_fraction: 0.85

context_servers:
  num_instances: 1
  max_num_tokens: 8192  # no stream waits for this worker, so its steps can be long
generation_servers:
  num_instances: 1
  max_batch_size: 256
