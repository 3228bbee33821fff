"""A folder that holds a whole model, and needs none of its author's code.

| File | Holds |
|---|---|
| `model.toml` | The manifest: labels, task, preprocessing and the format's version |
| `model.safetensors` | The network's `state_dict` |
| `constants.safetensors` | The other tensors that it reads |
| `model.json` | The network's operations, and the outputs and digests that each load checks |
| `layers.pt` | A torchvision detector's layers, in place of those operations |
"""
