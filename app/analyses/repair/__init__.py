"""Repair: training a model on the pairs of images that prove a finding, until it ignores that."""
