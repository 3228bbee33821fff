"""Batches of images: folders and archives, their label and box files, and the CSV we write."""

from gradsight.app.datasets.annotations import annotate, without_masks
from gradsight.app.datasets.archive import BatchLimits, unpack
from gradsight.app.datasets.export import csv_lines
from gradsight.app.datasets.files import AnnotationFile, Listing
from gradsight.app.datasets.folder import list_folder
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.masks import Mask
from gradsight.app.datasets.sources import Annotations, ColumnNames

__all__ = [
    "AnnotationFile",
    "Annotations",
    "BatchLimits",
    "ColumnNames",
    "Item",
    "Listing",
    "Mask",
    "annotate",
    "csv_lines",
    "list_folder",
    "unpack",
    "without_masks",
]
