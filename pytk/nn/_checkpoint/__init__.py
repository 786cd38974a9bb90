"""pytk.load_checkpoint: other libraries' quantised safetensors checkpoints."""
