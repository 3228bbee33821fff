"""Preprocessing: how a picture becomes a network's input."""
