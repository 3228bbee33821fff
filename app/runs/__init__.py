"""The one loop over many images, and the folder that it stores into. No HTTP, and no queue.

A run applies one analysis to a batch. A run that a server keeps is called an evaluation.

    analysis    what an analysis gives the loop; `registry` has the analyses by name
    rows        what every row says about its image; `exhibits` are what the gallery shows besides
    planning    from a checked request to the record that a run starts with
    loop        chunks of images to stored rows, then the stages; `crashes` finds a killer image
    folder      one run on disk; `records` are its documents
    reuse       an earlier run's images and labels, for a new run
    local       a whole run in the calling process; `changes` watches its files, `signals` stops it
    output      the user's folder for its results, and what may be replaced there
    upgrades    all that knows what earlier releases stored
"""
