"""Quantized linear layers: vLLM's configs say how a checkpoint is packed (configs.py), readers
turn its tensors into plain form (readers.py), and one linear method serves them all (method.py)."""
