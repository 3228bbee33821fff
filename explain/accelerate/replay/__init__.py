"""Recording a module's forward and backward pass once, and replaying a faster form of both.

`recorder.py` turns a pass into a graph of `nodes.py`. `simplifying.py`, `narrowing.py` and
`merging.py` rewrite the graph, in that order, around the kernels of `products.py`. `programs.py`
runs the result, and `blocks.py` puts it in the place of a module's `forward`.
"""
