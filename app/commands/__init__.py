"""One module for each command of `gradsight`."""
