"""The routes that KServe's and TorchServe's clients know, over the same service."""
