"""Turns kernel source into units. setup.py loads it on its own, so it imports nothing else of pytk."""
