# From the repository's root:  docker build -f deploy/Dockerfile -t baton .
# torch brings CUDA's libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc, and `ray up` reaches nodes and containers with ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/baton/constraints.txt RAY_USAGE_STATS_ENABLED=0

# Gigabytes that seldom change. KubeRay's probes need ray[default], and Ray's autoscaler needs boto3 on AWS.
COPY constraints.txt /opt/baton/
RUN pip install torch "ray[default]" boto3

COPY . /opt/baton
RUN pip install /opt/baton && rm -rf /opt/baton/build

# Not the source folder, whose package would hide the installed one.
WORKDIR /root
# Models and compiled kernels are kept in /root/.cache: mount it to keep them.
# Without BATON_API_KEY, Baton makes a key under /root/.local/state, and prints the file's name: mount that too.
EXPOSE 8000 8001
CMD ["baton", "serve", "--host", "0.0.0.0"]
