# Ray on your own nodes, for deploy/configs/two-nodes.yaml. See docs/cluster-files.md.
# Each node needs SSH, rsync, Docker and NVIDIA's container toolkit.
# Change the addresses, the user, the key and the image.
cluster_name: baton
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # Ray copies it to the head, which starts the other nodes

docker:
  image: registry.example.com/baton:0.3.0
  container_name: baton
  pull_before_run: true
  run_options:
    - --gpus=all
    - --shm-size=16g  # the ranks of a worker talk through it
    - --ulimit=nofile=65536:65536
    - --volume=baton-cache:/root/.cache
    - --volume=baton-state:/root/.local/state

# To outlive the loss of Ray's head, write the file below as docs/cluster-files.md says, and uncomment its line.
# file_mounts: {~/redis.env: ~/baton-redis.env}

head_start_ray_commands:
  - ray stop
  # Ray's newer autoscaler never starts the other nodes of the `local` provider, so this takes the older one.
  - if [ -f ~/redis.env ]; then . ~/redis.env; fi;
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
    ${RAY_REDIS_ADDRESS:+"--redis-password=${REDIS_PASSWORD:?}"}
worker_start_ray_commands:
  - ray stop
  - if [ -f ~/redis.env ]; then . ~/redis.env; unset RAY_REDIS_ADDRESS REDIS_PASSWORD; fi;
    ray start --address=$RAY_HEAD_IP:6379
