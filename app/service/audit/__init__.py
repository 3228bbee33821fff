"""The audit: an evaluation with controls and gates, which ends in a verdict for each method.

`planning` turns a request into a `Plan`. An `Auditor` measures images in any order and on any
worker, giving rows and a `Sighting` an image. `conclusion` makes the record and the report of them.
"""
