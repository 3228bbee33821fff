"""From bytes to an upright sRGB picture, and from a map to a picture."""
