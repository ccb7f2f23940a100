# Ray on your own nodes, without Docker, for deploy/configs/cpu-nodes.yaml. See docs/cluster-files.md.
# Each node needs SSH, rsync and the same Python, 3.11 or later, with venv. Change the addresses, the user and the key.
cluster_name: baton
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # Ray copies it to the head, which starts the other nodes

# All that the package is built from. The paths on the right start where you run `ray up`: in the repository's root.
file_mounts:
  ~/baton-source/README.md: README.md
  ~/baton-source/constraints.txt: constraints.txt
  ~/baton-source/pyproject.toml: pyproject.toml
  ~/baton-source/baton: baton
  ~/baton-source/ctx_worker: ctx_worker
  ~/baton-source/deploy: deploy
  ~/baton-source/gen_worker: gen_worker
  ~/baton-source/protos: protos
  ~/baton-source/router: router
  # To outlive the loss of Ray's head, write the file below as docs/cluster-files.md says, and uncomment its line.
  # ~/redis.env: ~/baton-redis.env
rsync_exclude: [__pycache__]

setup_commands:
  - python3 -m venv ~/baton-env
  - ~/baton-env/bin/pip install --quiet --constraint ~/baton-source/constraints.txt ~/baton-source
  # Ray reads ~/.bashrc before each command, and `ray down` expects to find `ray` on the path.
  - grep -q baton-env ~/.bashrc || echo 'source ~/baton-env/bin/activate' >> ~/.bashrc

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
