# TensorRT-LLM on two GPUs: one reads prompts and the other generates. See docs/tensorrt-llm.md.
#   baton serve -c deploy/configs/tensorrt-llm.yaml
model: Qwen/Qwen2.5-1.5B-Instruct
backend: tensorrt_llm
context: 1
generation: 1
routing: load_balancing

max_model_len: 8192
max_batch_size: 256
block_size: 32
free_gpu_memory_fraction: 0.8  # the transceiver's buffers need some of the rest

backend_args:
  cache_transceiver_config:
    backend: DEFAULT
    max_tokens_in_buffer: 8192
    kv_transfer_timeout_ms: 60000
