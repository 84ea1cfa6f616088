"""Sustained mixed load, and whether a server stays right and its memory flat."""
