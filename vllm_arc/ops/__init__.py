"""The kernels' Python interface. Each operation validates its tensors, plans a launch and makes it.
This package never imports vLLM."""
