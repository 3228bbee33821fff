"""Recording a module's forward and backward pass once, and replaying a faster form of both.

`passes.py` runs it under `recorder.py`, which makes a graph of `nodes.py`. `simplifying.py`,
`narrowing.py` and `merging.py` rewrite that, in order, around the kernels of `products.py`.
`programs.py` checks the result, `steps.py` runs it, and `blocks.py` puts it in the place of the
module's `forward`. Where a pass has to run as written, `packing.py` gives it those kernels alone.
"""
