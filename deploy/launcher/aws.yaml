# Ray on two EC2 instances with eight H100s each, for deploy/configs/two-nodes.yaml. See docs/cluster-files.md.
# Change the image. Ray's security group opens only SSH, so reach the router with `ray attach -p 8000`.
cluster_name: baton
auth_mode: token
max_workers: 1  # beside the head

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, because KV crosses between the nodes
  cache_stopped_nodes: false  # `ray down` terminates them

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &instance
      InstanceType: p5.48xlarge
      # It has Docker and NVIDIA's driver. Ray's default image is years older than the CUDA that torch brings.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *instance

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

# The image has all that Ray's defaults would install.
setup_commands: []
head_setup_commands: []

# To outlive the loss of Ray's head, write the file below as docs/cluster-files.md says, and uncomment its line.
# file_mounts: {~/redis.env: ~/baton-redis.env}

head_start_ray_commands:
  - ray stop
  - if [ -f ~/redis.env ]; then . ~/redis.env; fi;
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
    ${RAY_REDIS_ADDRESS:+"--redis-password=${REDIS_PASSWORD:?}"}
worker_start_ray_commands:
  - ray stop
  - if [ -f ~/redis.env ]; then . ~/redis.env; unset RAY_REDIS_ADDRESS REDIS_PASSWORD; fi;
    ray start --address=$RAY_HEAD_IP:6379
