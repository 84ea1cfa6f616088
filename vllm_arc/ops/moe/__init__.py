"""Mixtures of experts: routing, the experts' weights and where they live, and their MLP."""
