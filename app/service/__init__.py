"""The use cases, shared by HTTP, the terminal, workers and notebooks."""
