"""Building a network from each kind of source, with the weights that were saved."""
