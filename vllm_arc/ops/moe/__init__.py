"""MoE layers: routing, the experts' weights and their offload, and the experts' MLP."""
