# One server whose model is split over two cards. See docs/manual/several-cards.md.
#   docker compose -f compose.yaml -f compose.split.yaml up -d
services:
  vllm:
    command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} ${SPLIT:---tensor-parallel-size 2} ${ARGS:-}
    # oneCCL's ranks pass the cards' memory to each other with pidfd_getfd, which Docker's seccomp
    # profile allows only with this capability. The server is not root, so it gains just the right
    # to trace its own processes. Without it, tensors go through the host.
    cap_add: [SYS_PTRACE]
