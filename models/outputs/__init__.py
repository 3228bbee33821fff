"""Finding how to call a network, and which numbers of its output are the answer."""
