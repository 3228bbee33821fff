"""How torch runs a network: device, precision, bounded batches and the fast paths."""
