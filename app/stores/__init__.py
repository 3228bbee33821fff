"""Files in a store that fsspec opens: finding them, and reading them as they are needed."""
