"""A batch for a model of volumes: files stacked into series and clips, and label volumes."""
