"""Explaining an image that is far larger than the model's input, at its own resolution.

support    whether a model can be given tiles, and what it then gets
questions  one question for all the tiles, of a classifier or of a segmenter
maps       the passes over the tiles, and the map that is put together from them
"""
