"""The calls behind `gradsight.app`'s functions, `Client` and the commands, each written once.

backend    what a call needs of a model, wherever that runs
local      a model in this process
remote     a model on a server
arguments  Python's values and paths as the content that a backend takes
batches    a call's images and keywords as a run
public     the calls, and `Client`, which makes them on a server
here       the calls in this process
"""
