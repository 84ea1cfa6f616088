"""Helpers that know nothing of vLLM or of the device."""
