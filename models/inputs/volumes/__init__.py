"""Scans and clips: their voxels, how those lie in the patient, and how they become an input."""
