"""The `compare` analysis: two models on the same images, and a gate on the new one."""
