"""Fuses a model's operations without compiling any kernel.

Dynamo traces the model, passes rewrite the graph to call our fused ops, and FX turns the result
into a Python function.
"""
