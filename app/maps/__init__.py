"""Maps as files in a user's folder, whether the `maps` analysis drew them or single requests did.

index    a map's row, the names of its files, and `index.csv`
saving   from `maps.zip` into the user's folder, beside the maps of earlier runs
results  what a Python call gives
"""
