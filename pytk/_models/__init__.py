"""Whole models: quantising them, and loading and saving their checkpoints."""
