"""Evaluations that outlive their process, and spread over many.

The data folder holds everything about an evaluation: its request, images, rows and outcome. DBOS
only hands its images out to workers, so that database can be rebuilt from the folder at any time.

    service     what a server or a worker holds, and its background thread
    store       the data folder; `folder` is one evaluation in it, `records` its documents
    measuring   a chunk of images to rows, whatever goes wrong; it needs no DBOS
    workflow    the one DBOS workflow; `dispatcher` starts DBOS and repairs its queue
"""
