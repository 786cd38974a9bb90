"""Timing calls on the GPU: the timer that the benchmark uses, and pytk.tune."""
