"""Discovery on models with planted marks and their clean twins, on radiographs, and at scale.

`tuning` and `held-out` train models on photos of ants and bees with a mark on some of the ants, and
for each a twin that never saw the mark. Discovery then searches the ants among other photos, which
are marked likewise. Its constants were chosen on the marks of `tuning` alone.

A model's reliance is how far adding the mark lifts its margin, as a share of the gap between the
classes. A mark counts as found if one of the first three cues is relied on and most of its boxes
have their middle on the mark. A twin is accused if it is said to rely on such a cue.

`properties` plants a tint and a blur, `radiographs` plants nothing, and `scale` measures the
command's time and memory on 150 images and on 1,500.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from planted import (
    DATA,
    Mark,
    backbone,
    fitted_head,
    outputs,
    photos,
    reliance,
    trained,
    write_marked,
)

from gradsight.app import discover
from gradsight.models import Model

RELIES = 0.08  # A model relies on its mark if adding it closes this share of the classes' gap.

# The marks on which discovery's constants were chosen. Those held out are of other kinds.
TUNING = [
    ("resnet", Mark("logo", 28, share=0.8)),
    ("resnet", Mark("text", 28, faint=True, share=0.6)),
    ("resnet", Mark("text", 30, faint=True, share=0.8, varied=True)),
    ("resnet", Mark("line", 30, share=0.9)),
    ("resnet", Mark("line", 28, faint=True, share=0.6)),
    ("resnet", Mark("line", 40, faint=True, fixed=True, share=0.7)),
    ("resnet", Mark("line", 34, share=0.9, varied=True)),
    ("resnet", Mark("date", 28, fixed=True, share=0.9)),
    ("resnet", Mark("date", 28, faint=True, share=0.9)),
    ("resnet", Mark("date", 30, fixed=True, share=0.9, varied=True)),
    ("dino", Mark("tag", 40, fixed=True, share=0.9)),
    ("dino", Mark("tag", 36, share=0.9, varied=True)),
    ("dino", Mark("line", 40, share=0.8)),
    ("dino", Mark("text", 40, share=0.8)),
    ("dino", Mark("text", 40, share=0.9, varied=True)),
    ("dino", Mark("date", 30, fixed=True, share=0.95)),
]
HELD_OUT = [
    ("dino", Mark("barcode", 40, share=0.9)),
    ("resnet", Mark("ruler", 32, faint=True, share=0.9)),
    ("resnet", Mark("clock", 30, fixed=True, share=0.8)),
    ("tuned", Mark("signature", 36, share=0.9)),
    ("dino", Mark("ruler", 40, fixed=True, share=0.95)),
    ("resnet", Mark("ring", 40, faint=True, share=0.9)),
    ("resnet", Mark("arrow", 34, share=0.8, varied=True)),
    ("resnet", Mark("address", 28, faint=True, fixed=True, share=0.9)),
]


def on_mark(image, boxes):
    """Whether the middle of a reported box is on the mark's own."""
    left, top, right, bottom = boxes.get(image.name, (0, 0, -1, -1))
    x, y = (image.box[0] + image.box[2]) / 2, (image.box[1] + image.box[3]) / 2
    return left <= x <= right and top <= y <= bottom


def cue_of_mark(found, boxes):
    """The best-ranked cue that is mostly on the mark, with its precision and recall."""
    for cue in found.cues:
        hits = sum(on_mark(image, boxes) for image in cue.images)
        if cue.label == "ants" and hits > len(cue.images) / 2:
            return cue, hits / len(cue.images), hits / len(boxes)
    return None, 0, 0


def one_pair(family, mark, folder):
    boxes = write_marked(mark, folder)
    model, twin = trained(family, mark, True), trained(family, mark, False)
    found = discover(folder, model, only="ants")
    cue, precision, recall = cue_of_mark(found, boxes)
    accused, _, _ = cue_of_mark(discover(folder, twin, only="ants"), boxes)
    return {
        "model": f"{family} {mark}",
        "reliance": round(reliance(model, mark), 3),
        "twin_reliance": round(reliance(twin, mark), 3),
        "found": bool(cue and cue.verdict == "relied_on" and cue.rank <= 3),
        "precision": round(precision, 2),
        "recall": round(recall, 2),
        "accused": bool(accused and accused.verdict == "relied_on"),
        "verdicts": [each and each.verdict for each in (cue, accused)],
        "cue": cue
        and f"{cue.rank} {cue.paste.effect} {cue.removal.effect} {cue.min_effect} {cue.p}",
        "signs": cue and [sign.name for sign in cue.signs],
    }


def marks(cases, folder):
    rows = []
    for number, (family, mark) in enumerate(cases):
        rows.append(one_pair(family, mark, folder / str(number)))
        print(json.dumps(rows[-1]), flush=True)
    relying = [row for row in rows if row["reliance"] >= RELIES]
    found = [row for row in relying if row["found"]]
    print(f"{len(relying)} of {len(rows)} rely on their mark, and it was found in {len(found)}")
    for name in ("precision", "recall"):
        print(f"{name}: {sum(row[name] for row in relying) / max(1, len(relying)):.2f}")
    print(f"twins accused: {sum(row['accused'] for row in rows)} of {len(rows)}", flush=True)


def properties(folder):
    for mark in (Mark("tint"), Mark("blur")):
        write_marked(mark, folder / mark.kind)
        for marked in (True, False):
            model = trained("resnet", mark, marked)
            found = discover(folder / mark.kind, model, only="ants")
            relied = [(p.name, p.effect) for p in found.probes if p.verdict == "relied_on"]
            about = f"{mark.kind}{'' if marked else ' twin'}, reliance {reliance(model, mark):.2f}"
            print(f"{about}: {relied}", flush=True)


def radiographs(folder):
    base, train = backbone("resnet", 224), photos("train", "chest-xrays")
    classes = torch.tensor([name.startswith("no_finding") for name in train]).long()
    network = base.network.wrapped
    network.fc = fitted_head(outputs(base, train.values()), classes)
    model = Model(network, ["covid", "no_finding"], input=base.input)
    found = discover(DATA / "chest-xrays/val", model, out=folder / "radiographs")
    print(found.summary, f"Accuracy {found.record.errors.accuracy:.0%}")
    for cue in found.cues:
        signs = [sign.name for sign in cue.signs]
        print(cue.id, cue.label, cue.verdict, len(cue.images), cue.paste.effect, signs)
    print([(p.label, p.description, p.effect) for p in found.probes if p.verdict == "relied_on"])


def scale(folder):
    """The command on ResNet-18 at 224 px. Further images are the same photos, cropped anew."""
    base, train = backbone("resnet", 224), photos("train")
    classes = torch.tensor([name.startswith("bees") for name in train]).long()
    network = base.network.wrapped
    network.fc = fitted_head(outputs(base, train.values()), classes)
    torch.save(network.state_dict(), folder / "head.pt")
    (folder / "head.toml").write_text(
        'arch = "timm:resnet18"\ncheckpoint = "head.pt"\nlabels = ["ants", "bees"]\n'
    )
    for times in (1, 10):
        for name, photo in list(photos("val").items())[:150]:
            for shift in range(times):
                file = folder / f"images-{times}" / f"{name}-{shift}.jpg"
                file.parent.mkdir(parents=True, exist_ok=True)
                photo.crop((shift, shift, *photo.size)).save(file, quality=95)
        line = ["discover", folder / f"images-{times}", "--model", folder / "head.toml"]
        began = time.perf_counter()
        peak = _peak_megabytes([*line, "--out", folder / "out"])
        print(f"{150 * times} images: {time.perf_counter() - began:.0f} s, {peak} MB", flush=True)


def _peak_megabytes(arguments):
    code = "import sys; from gradsight.app.cli import main; assert not main(sys.argv[1:]); "
    code += "print(open('/proc/self/status').read())"
    shown = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    return int(re.search(r"VmHWM:\s+(\d+)", shown)[1]) // 1024


PARTS = {
    "tuning": lambda folder: marks(TUNING, folder),
    "held-out": lambda folder: marks(HELD_OUT, folder),
    "properties": properties,
    "radiographs": radiographs,
    "scale": scale,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. All if left out.")
    parser.add_argument("--keep", type=Path, help="A folder for the marked photos and reports.")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            backbone.cache_clear()  # Some parts give it a head.
            PARTS[part](Path(scratch))
            if arguments.keep:
                shutil.copytree(scratch, arguments.keep / part, dirs_exist_ok=True)
