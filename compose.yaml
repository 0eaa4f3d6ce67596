# A Ray cluster, one training run on it, and a server for that run's best policy.
# docs/clusters.md lists the STAMPEDE_* variables.
name: stampede

x-node: &node
  image: &image ${STAMPEDE_IMAGE:-stampede}
  pull_policy: never # the token service builds it
  init: true
  restart: unless-stopped
  shm_size: ${STAMPEDE_SHM:-2gb}
  working_dir: /srv/code
  volumes:
    - token:/srv/token:ro
    - runs:/srv/stampede/runs
    - ${STAMPEDE_CODE:-./examples/maze}:/srv/code:ro
  environment:
    RAY_AUTH_TOKEN_PATH: /srv/token/token
    STAMPEDE_WORKERS: ${STAMPEDE_WORKERS:-1}
    STAMPEDE_WORKER_CPUS:
    STAMPEDE_RUN:
    WANDB_API_KEY:
    WANDB_BASE_URL:
    WANDB_MODE:
  healthcheck: &health
    test: wget --no-proxy -q -O - http://127.0.0.1:52365/api/healthz
    interval: 5s
    timeout: 10s
    start_period: 2m

services:
  token:
    image: *image
    pull_policy: build
    build:
      context: .
      args:
        TORCH_INDEX: ${STAMPEDE_TORCH_INDEX:-}
        PACKAGES: ${STAMPEDE_PACKAGES:-}
    command: sh /srv/deploy/token.sh /srv/token/token
    volumes:
      - token:/srv/token

  head:
    <<: *node
    command: sh /srv/deploy/node.sh --head --block --num-cpus=0 --num-gpus=0 --dashboard-host=0.0.0.0
    ports:
      - 127.0.0.1:${STAMPEDE_PORT:-8265}:8265
    healthcheck:
      <<: *health
      test: wget --no-proxy -q -O - http://127.0.0.1:8265/api/gcs_healthz http://127.0.0.1:52365/api/healthz
    depends_on:
      token: {condition: service_completed_successfully}

  worker:
    <<: *node
    command: sh /srv/deploy/worker.sh head:6379
    deploy:
      replicas: ${STAMPEDE_WORKERS:-1}
    depends_on:
      head: {condition: service_healthy}

  trainer:
    <<: *node
    command: sh /srv/deploy/trainer.sh head:6379 ${STAMPEDE_TRAIN:-dqn-cartpole}
    restart: on-failure:5
    stop_grace_period: 2m
    depends_on: # also makes it stop first, while its learner is there to be saved
      worker: {condition: service_healthy}

  server:
    <<: *node
    command: sh /srv/deploy/server.sh ${STAMPEDE_TRAIN:-dqn-cartpole}
    volumes: # without the cluster's token, since clients reach this container
      - server-token:/srv/token
      - runs:/srv/stampede/runs
      - ${STAMPEDE_CODE:-./examples/maze}:/srv/code:ro
    environment:
      STAMPEDE_RUN:
      STAMPEDE_SERVE:
      STAMPEDE_TOKEN:
    ports:
      - 127.0.0.1:${STAMPEDE_SERVE_PORT:-8000}:8000
    healthcheck:
      <<: *health
      test: wget --no-proxy -q -O - http://127.0.0.1:8000/health
      start_period: 24h # it waits for the run's first policy
    depends_on:
      token: {condition: service_completed_successfully}

volumes:
  runs:
  server-token:
  token:
