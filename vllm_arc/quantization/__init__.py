"""Quantization methods, registered with vLLM."""
