"""An analysis that no other file knows of: how bright each image is, and which is the brightest."""

import json
import os
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import BaseModel

from gradsight.app.options.fields import option
from gradsight.app.runs.analysis import Analysis, ImageResult, StageOutput
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.rows import ImageRow


class BrightnessOptions(TypedDict, total=False):
    scale: Annotated[float, option(1.0, "Multiplies each brightness.")]


class BrightnessRow(ImageRow):
    brightness: float | None = None


class Worker(BaseModel):
    process: int | None = None


@ANALYSES.register("brightness")
class Brightness(Analysis):
    Options, Row, Artefact = BrightnessOptions, BrightnessRow, Worker
    stages, files = ("rank", "name"), ("brightest.txt",)

    def measure(self, cases, batch):
        means = (self.options["scale"] * batch.inputs.mean((1, 2, 3))).tolist()
        rows = (
            BrightnessRow(position=case.position, name=case.item.name, brightness=mean)
            for case, mean in zip(cases, means, strict=True)
        )
        return [ImageResult([row], Worker(process=os.getpid())) for row in rows]

    def run_stage(self, stage, run):
        if stage == "rank":
            rows = sorted((r for r in run.rows() if not r.error), key=lambda r: -r.brightness)
            processes = len({each.process for each in run.artefacts()} - {None})
            ranking = json.dumps([row.name for row in rows])
            return StageOutput({"ranking.json": ranking}, [f"{processes} processes measured"])
        if Path(os.environ.get("GRADSIGHT_TEST_DEADLY_STAGE", "nowhere")).exists():
            os._exit(9)
        ranking = json.loads(run.folder.file("ranking.json").read_bytes())
        return StageOutput({"brightest.txt": ranking[0]})
