"""What vllm-arc makes of vLLM's configuration: refusals, its own settings, and memory sizing."""
