"""Source text to a cached unit. It needs no GPU, and knows nothing about what the kernels do."""
