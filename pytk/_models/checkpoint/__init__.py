"""Quantised safetensors checkpoints, pytk's own and other libraries'."""
