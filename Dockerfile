FROM python:3.11.13-slim-bookworm

# torch.compile calls g++, and health checks call wget. Debian withdraws superseded versions, so a pin would break.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

# Empty takes pip's default torch, which brings CUDA with it and runs without a GPU too.
# PyTorch's index of CPU builds gives a far smaller image.
ARG TORCH_INDEX=""
COPY deploy/versions.txt /srv/deploy/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /srv/deploy/versions.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

ARG EXTRAS="atari,data,mujoco,onnx,sweep,teams,tensorboard,video,workspace"
ARG PACKAGES=""
# hadolint ignore=DL3013,SC2086
RUN --mount=target=/tmp/source,rw \
    pip install --no-cache-dir -c /srv/deploy/versions.txt "/tmp/source[$EXTRAS]" $PACKAGES
COPY deploy/ /srv/deploy/

# A new volume takes its owner from the folder that it covers.
# Without ray_bootstrap_config.yaml, a head asks cloud metadata addresses where it runs.
RUN useradd --uid 1000 --user-group --create-home --home-dir /srv/stampede stampede \
    && install -d -o stampede -g stampede /srv/stampede/runs /srv/token \
    && echo '{}' >/srv/stampede/ray_bootstrap_config.yaml
USER 1000:1000
WORKDIR /srv/stampede

ENV HOME=/srv/stampede
ENV PYTHONUNBUFFERED=1
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the GPU's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Ray's 3 seconds between `ray job stop` and SIGKILL are too few to save a large replay buffer.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
CMD ["stampede", "--help"]
