# What compose.yaml and compose.cpu.yaml share. It is not run by itself.
services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE:
        TORCH_BACKEND:
    # The image is built here. Its name on a registry would be someone else's.
    pull_policy: build
    command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} ${ARGS:-}
    # Every variable in .env reaches the container.
    env_file:
      - { path: .env, required: false }
    # These are also taken from the shell.
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?copy .env.example to .env and choose a key}
      HF_TOKEN:
      HF_HUB_OFFLINE:
      HF_ENDPOINT:
      VLLM_LOGGING_LEVEL:
      VLLM_ARC_KERNELS:
      VLLM_ARC_GRAPHS:
      VLLM_ARC_SELFTEST:
      VLLM_ARC_TUNE:
      VLLM_ARC_STEP_TIMEOUT:
      VLLM_ARC_COLLECTIVES:
      VLLM_ARC_RANK_TIMEOUT:
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:8000
    volumes:
      # The driver's finished kernels, and vLLM's own cache.
      - cache:/home/vllm/.cache
      - huggingface:/home/vllm/.cache/huggingface
      - ${MODELS_DIR:-models}:/models:ro
    healthcheck:
      test: [CMD, healthcheck.py]
      interval: 30s
      timeout: 70s
      retries: 3
      # Time to download a model. It ends with the first token.
      start_period: 30m
    restart: unless-stopped
    init: true
    stop_grace_period: 30s
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    shm_size: 1gb
    ulimits:
      nofile: 65535
    logging:
      driver: local
