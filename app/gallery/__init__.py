"""Browsing an evaluation's images. All that is stored for it lies in the evaluation's `cache/`.

index       the rows as a SQLite database, which follows the run as it goes on
listing     a page of images, filtered and sorted; `confusion` counts them by class
thumbnails  an image, its map or a part of it, as a small JPEG
"""
