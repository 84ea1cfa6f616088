"""Captures the model's step as graphs, checks them and replays them."""
