"""Scans and clips: reading their files, and putting a map back on their voxels and slices."""
