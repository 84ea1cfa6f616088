from vllm_arc.worker.triton_overrides import WithGrid, by_name  # noqa: F401
