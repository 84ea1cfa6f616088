"""Loads quantized checkpoints, and quantizes 16-bit ones while they load.

configs/ says how a checkpoint is laid out, readers.py turns its tensors into plain form, and
linear_method.py and moe_method.py pack the result for the kernels.
"""
