"""The queue and the workers, which let runs outlive their process and spread over many.

The data folder holds everything about an evaluation: its request, images, rows and outcome. DBOS
only hands its images out to workers, so that database can be rebuilt from the folder at any time.

    service     what a server or a worker holds, and its background thread
    store       the data folder, with a run's folder for each evaluation
    workflow    the one DBOS workflow; `dispatcher` starts DBOS and repairs its queue
    worker      the workflow's steps, which call the loop in `runs`
    roster      which workers are alive on Postgres, and what they can run
"""
