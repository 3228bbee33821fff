"""Batches of images: folders and archives, their label and box files, and the CSV we write."""

from gradsight.app.datasets.annotations import annotate
from gradsight.app.datasets.archive import BatchLimits, unpack
from gradsight.app.datasets.export import csv_lines
from gradsight.app.datasets.folder import read_folder
from gradsight.app.datasets.items import Box, Item

__all__ = ["BatchLimits", "Box", "Item", "annotate", "csv_lines", "read_folder", "unpack"]
