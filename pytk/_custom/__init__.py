"""Kernels compiled after pytk was: users' templates, and what they share with plans."""
