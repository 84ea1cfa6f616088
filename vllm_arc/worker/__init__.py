"""vLLM's worker and model runner, with our kernels in place of its Triton ones."""
