"""What cues, probes, backgrounds and a user's own changes share.

A `Change` makes two versions of a picture, the changed one and its control. The model's outputs on
those and on the picture as it is are an `Observation`. `weigh` turns observations into `Evidence`,
which gives the one record, a `Finding`.
"""
