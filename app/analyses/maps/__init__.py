"""The `maps` analysis: every image's overlay and raw values.

index     a map's row, the names of its files, and `index.csv`
analysis  drawing the maps, and packing them as `maps.zip`
saving    from `maps.zip` into the user's folder, beside the maps of earlier runs
results   what a Python call gives
"""

from gradsight.app.analyses.maps.analysis import MapsAnalysis
from gradsight.app.analyses.maps.results import MapCollector, Maps, SavedMap

__all__ = ["MapCollector", "Maps", "MapsAnalysis", "SavedMap"]
