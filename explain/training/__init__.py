"""Training a classifier on pairs of images, so that it ignores what differs within a pair.

Everything here takes (N, V, ...) tensors: V views of each of N images. The first view is the image
as it is, and each further two are a control and a change.
"""
