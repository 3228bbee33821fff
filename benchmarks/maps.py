"""How good each method's maps are on a folder of photos, and how far the first method leads.

The measure is relevance gain, with patches of 16 pixels and 6 steps, and with `--focus` also the
focus on one mosaic a photo. An unusable map earns what a random one expects. Intervals are 95%,
over the photos, and leads are paired.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gradsight.app.datasets import list_folder
from gradsight.app.imaging.draw import Canvas
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.explain import BENCHMARKS, Batch, ExplainedBatch, Explainer, Target
from gradsight.explain.benchmarks.statistics import Estimate, bootstrap, paired
from gradsight.explain.benchmarks.tiles import Tiles
from gradsight.explain.methods.controls import CONTROLS
from gradsight.models import load_model

SIDE, COLUMNS, PICTURES = 256, 6, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `gradsight serve`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", default="auto,gradcam,control_centre")
    parser.add_argument("--focus", action="store_true", help="also score one mosaic a photo")
    parser.add_argument("--sheet", type=Path, help="a picture of the first method's first 30 maps")
    options = parser.parse_args()
    served = ServedModel(load_model(options.model), read_settings())
    photos = [
        served.reader.prepare(item.source, to_draw=True)
        for item in list_folder(options.folder).images
    ]
    inputs = torch.stack([photo.tensor for photo in photos])
    explainers = {name: explainer(served, name) for name in options.methods.split(",")}
    context = {"num_labels": len(served.labels), "activation_fn": served.activation}
    benchmarks = {"gain": BENCHMARKS["relevance_gain"].create({"patch": 16, "steps": 6}, **context)}
    if options.focus:
        benchmarks["focus"] = BENCHMARKS["focus"].create(
            {"mosaics": 1}, tiles=Tiles(inputs), **context
        )

    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    first, maps = next(iter(explainers)), []
    for images in inputs.split(4):
        batch, targets = Batch(served.runner, images), [Target()] * len(images)
        explained = {name: ExplainedBatch.run(e, batch, targets) for name, e in explainers.items()}
        maps += list(explained[first].maps[:, 0].cpu().numpy())
        for kind, benchmark in benchmarks.items():
            for name, found in zip(explained, benchmark.scores([*explained.values()]), strict=True):
                # As in an audit, an unusable map earns what a random one expects.
                chance = 0.25 if kind == "focus" else 0
                scores[name, kind] += [chance if score.reason else score.value for score in found]
        if options.sheet and len(maps) - len(images) < min(PICTURES, len(photos)) <= len(maps):
            draw_sheet([photo.canvas for photo in photos], maps[:PICTURES]).save(options.sheet)
        print(f"{len(maps)} of {len(photos)} photos", file=sys.stderr, flush=True)

    print(f"{served.name}, {len(photos)} photos; {first} has {explainers[first].settings}\n")
    columns = ["Method", "Gain", f"Lead of `{first}`", *["Focus"] * options.focus]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in explainers:
        own = {kind: np.array(scores[name, kind]) for kind in benchmarks}
        lead = "" if name == first else shown(paired(np.array(scores[first, "gain"]), own["gain"]))
        gain, *focus = (shown(bootstrap(values)) for values in own.values())
        print("| " + " | ".join([f"`{name}`", gain, lead, *focus]) + " |")


def explainer(served: ServedModel, name: str) -> Explainer:
    if name in CONTROLS:
        return CONTROLS[name].create(network=served.network)
    return served.settled_explainer(name, None, None, 0)


def shown(found: Estimate) -> str:
    interval = " ({:.3f} to {:.3f})".format(*found.ci95) if found.ci95 else ""
    return f"{found.mean:.3f}{interval}"


def draw_sheet(canvases: list[Canvas], maps: list[np.ndarray]) -> Image.Image:
    sheet = Image.new("RGB", (COLUMNS * SIDE, -(-len(maps) // COLUMNS) * SIDE), "white")
    for place, (canvas, values) in enumerate(zip(canvases, maps, strict=False)):
        overlay = canvas.overlay(values, signed=False)
        overlay.thumbnail((SIDE, SIDE))
        sheet.paste(overlay, (place % COLUMNS * SIDE, place // COLUMNS * SIDE))
    return sheet


if __name__ == "__main__":
    main()
