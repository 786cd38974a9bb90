"""pytk.fuse."""
