# One worker on two nodes with eight H100s each:  baton up -c deploy/configs/across-nodes.yaml --address auto
# It listens on every interface, so requests need a key: set BATON_API_KEY first, or Baton makes one.
model: deepseek-ai/DeepSeek-V3  # its 695 GB do not fit one such node
hostname: 0.0.0.0
port: 8000

device: cuda
tensor_parallel_size: 8  # the GPUs of one node divide each layer
pipeline_parallel_size: 2  # each node takes half of the layers
max_model_len: 32768

context_servers:
  num_instances: 0  # with two more nodes, set this to 1 to split prompts from generation
generation_servers:
  num_instances: 1
