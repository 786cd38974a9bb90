"""How one quantised matrix lies in a checkpoint. Each layout reads its tensors, and writes them."""
