"""Finding the layers of a network that have a spatial grid, by running it."""
