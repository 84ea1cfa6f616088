"""Fusion without code generation: Dynamo traces the model, passes rewrite the graph to our fused
operations, and an interpreter runs it."""
