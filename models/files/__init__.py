"""Reading a model's files, and finding a network's tensors in them."""
