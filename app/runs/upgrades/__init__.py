"""All that knows what earlier releases stored. The rest of the code reads only today's format.

data_folder  the data folder's format version, and opening a folder of any version
evaluation   one run's folder, and `audit.json`
inputs       the preprocessing that an earlier release gave a model
local_runs   finding a run that an earlier release left unfinished in a user's folder

A crash may interrupt an upgrade, so every step replaces whole files, and is safe to run again.
"""
