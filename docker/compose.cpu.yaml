# One server without a card, in place of compose.yaml: docker compose -f compose.cpu.yaml up -d
name: vllm-arc

services:
  vllm:
    extends: { file: server.yaml, service: server }
    image: vllm-arc:cpu
    build:
      target: cpu

volumes:
  cache:
  huggingface:
  models:
