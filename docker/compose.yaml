# One server on an Intel GPU. Copy .env.example to .env, then: docker compose up -d
name: vllm-arc

services:
  vllm:
    extends: { file: server.yaml, service: server }
    image: vllm-arc:xpu
    build:
      target: xpu
    devices:
      - /dev/dri:/dev/dri
    # By number, because the image has no group of the host's name.
    group_add:
      - ${RENDER_GID:?set it in .env to the output of stat -c %g /dev/dri/renderD128}
    volumes:
      # `devices` leaves these links out.
      - /dev/dri/by-path:/dev/dri/by-path:ro
    environment:
      ZE_AFFINITY_MASK:

volumes:
  cache:
  huggingface:
  models:
