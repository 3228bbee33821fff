"""Repair on planted marks, potato leaves, a watermark and twins, and what it costs.

Every repair is judged on other images than it was given, with marks and swaps that are made here.
Times are CPU times, on one thread.

`marks` trains models on photos of ants and bees with a mark on the ants, and twins without it.
Discovery finds the mark, and the repair gets that finding and the training folder. A group is a
class with or without the mark. Only the models whose worst group is 15 points or more below their
twin's count, and one whose repair gives up counts as it was planted. The rivals retrain the last
layer with the true groups reweighted (DFR), or project the mark's direction out (P-ClArC).
"""

import argparse
import copy
import csv
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import measuring
import torch
from backgrounds import labelled, leaf_model, on_cloth, swapped_accuracy
from PIL import Image
from planted import DATA, Mark, fitted_head, outputs
from safetensors.torch import load_file
from scenes import accuracy
from shortcuts import Shortcut, accuracies, classes_of, features, unseen_images

from gradsight.app import discover, repair, what_if
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.models import Model, load_model

LEAST_GAP = 0.15  # Between a planted model's worst group and its twin's.
CARTON = 478

# The constants were chosen on tags, logos and text, on the leaves' model of seed 0, and on the
# watermark's own photos.
HELD_OUT = [
    Shortcut("resnet", False, Mark("barcode", 48, share=1.0)),
    Shortcut("mobilenet", False, Mark("barcode", 56, share=1.0, fixed=True)),
    Shortcut("mobilenet", True, Mark("clock", 44, share=0.95, fixed=True)),
    Shortcut("dino", False, Mark("barcode", 56, share=1.0)),
    Shortcut("resnet", False, Mark("arrow", 48, share=0.95, varied=True)),
    Shortcut("mobilenet", False, Mark("clock", 52, share=1.0)),
    Shortcut("mobilenet", True, Mark("barcode", 40, share=0.9)),
    Shortcut("dino", False, Mark("clock", 52, share=1.0, fixed=True)),
    Shortcut("mobilenet", False, Mark("ruler", 56, share=1.0, fixed=True)),
    Shortcut("mobilenet", True, Mark("arrow", 48, share=1.0, varied=True)),
    Shortcut("dino", False, Mark("barcode", 64, share=0.95, fixed=True)),
    Shortcut("mobilenet", False, Mark("barcode", 52, share=0.95)),
    Shortcut("mobilenet", True, Mark("ruler", 44, share=1.0)),
    Shortcut("dino", False, Mark("arrow", 64, share=1.0)),
    Shortcut("mobilenet", False, Mark("arrow", 64, share=1.0, varied=True)),
    Shortcut("resnet", True, Mark("barcode", 48, share=0.95)),
    Shortcut("mobilenet", False, Mark("clock", 60, share=1.0, fixed=True)),
    Shortcut("mobilenet", True, Mark("barcode", 48, share=1.0, fixed=True)),
    Shortcut("mobilenet", False, Mark("barcode", 44, share=1.0, varied=True)),
]


def repaired(model, images, findings, remove, out):
    """Repair, and load the checkpoint as a user would. The model is None if none was written."""
    record = repair(images, model, findings=findings, remove=remove, out=out).to_dict()
    if not record["repaired"]:
        return None, record
    network = copy.deepcopy(getattr(model.network, "wrapped", model.network))
    network.load_state_dict(load_file(out / "model.safetensors"))
    return Model(network, list(model.labels), input=model.input, returns="logits"), record


def best_cue(findings):
    return next((cue["id"] for cue in findings["cues"] if cue["verdict"] == "relied_on"), None)


def reweighted(trained_on, marked):
    """Fit a new head with the four groups weighted alike, as DFR does, given the true groups."""
    classes = classes_of("train")
    groups = 2 * classes + marked
    weights = 1 / groups.bincount()[groups]
    return fitted_head(trained_on, classes, weights / weights.mean())


def projected(head, plain, pasted):
    """Give every image the same amount of the mark's mean direction as plain ones, as P-ClArC."""
    direction = torch.nn.functional.normalize((pasted - plain).mean(0), dim=0)
    usual = (plain @ direction).mean()
    return lambda values: head(values - (values @ direction - usual)[:, None] * direction)


def with_crops(photos, patches):
    for number, photo in enumerate(photos):
        crop, pasted = patches[number % len(patches)], photo.copy()
        pasted.paste(
            crop.image,
            (int(crop.at.left * photo.width), int(crop.at.top * photo.height)),
            crop.image,
        )
        yield pasted


def rivals(case, kept, unseen):
    """Measure the two usual repairs. `unseen` are the model's features of the test images."""
    model, images, findings = case.model(kept), case.images(), case.findings(kept)
    trained_on, is_bee = features(model, images.values()), classes_of("train") == 1
    marked = torch.tensor([case.mark.is_on(name) for name in images])
    bees = [photo for name, photo in images.items() if name.startswith("bees")]
    patches = FindingsFile.of(findings).finding(best_cue(findings)).restored().patches
    pasted = features(model, with_crops(bees, patches))
    return {
        "reweighted": accuracies(reweighted(trained_on, marked)(unseen)),
        "projected": accuracies(projected(model.network.fc, trained_on[is_bee], pasted)(unseen)),
    }


def remembered(file, measure):
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def planted_row(case, kept):
    """Measure all but the repair. Each pair is the worst group's accuracy, and the clean one."""
    model, twin = case.model(kept), case.twin.model(kept)
    images = unseen_images(case.mark)
    unseen = features(model, images)
    row = {"model": str(case), "planted": accuracies(model.network.fc(unseen))}
    row["twin"] = accuracies(outputs(twin, images) if case.whole else twin.network.fc(unseen))
    if row["twin"][0] - row["planted"][0] >= LEAST_GAP:
        row["cue"] = best_cue(case.findings(kept))
        row |= rivals(case, kept, unseen) if row["cue"] else {}
    return row


def repair_row(case, cue, kept):
    model, out = case.model(kept), kept / f"repair-{case}"
    new, record = repaired(model, case.folder(kept), case.findings(kept), [cue], out)
    figures = accuracies(outputs(new or model, unseen_images(case.mark)))
    return {"repaired": figures, "layers": new and record["training"]["layers"]}


def marks(kept):
    rows = []
    for case in HELD_OUT:
        row = remembered(kept / f"planted-{case}.json", partial(planted_row, case, kept))
        if row.get("cue"):
            measure = partial(repair_row, case, row["cue"], kept)
            row |= remembered(kept / f"repaired-{case}.json", measure)
        print(json.dumps(row), flush=True)
        if "cue" in row:
            rows.append(row)
    print(f"{len(rows)} of {len(HELD_OUT)} have a worst group {LEAST_GAP:.0%} below their twin's")
    twins = torch.tensor([row["twin"] for row in rows])
    for name in ("twin", "planted", "reweighted", "projected", "repaired"):
        figures = torch.tensor([row.get(name, row["planted"]) for row in rows])
        near = figures >= twins - torch.tensor([0.05, 0.02]) - 1e-6
        print(
            f"{name}: worst group {figures[:, 0].mean():.3f}, clean {figures[:, 1].mean():.3f}; "
            f"as the twin in {near[:, 0].sum()} and {near[:, 1].sum()}, both {near.all(1).sum()}"
        )


def twins(kept):
    """Ask to remove a planted model's cue from its twin, on the folder that has the mark."""
    for case in (HELD_OUT[1], HELD_OUT[6]):
        twin, findings, images = (
            case.twin.model(kept),
            case.findings(kept),
            unseen_images(case.mark),
        )
        out = kept / f"twin-{case}"
        new, record = repaired(twin, case.folder(kept), findings, [best_cue(findings)], out)
        figures = [accuracies(outputs(each, images)) for each in (twin, new) if each]
        print(case.twin, figures, record["summary"], flush=True)


def leaves(kept):
    images, classes, _ = labelled("val", "potato-leaves")
    for seed in (1, 2):
        model, folder = leaf_model(seed), DATA / "potato-leaves/train"
        findings = what_if(folder, model, swap="background")
        new, record = repaired(model, folder, findings, ["change"], kept / f"leaves-{seed}")
        for name, each in (("before", model), ("after", new or model)):
            swapped = swapped_accuracy(each, "potato-leaves", on_cloth)
            print(f"{name}: {accuracy(each, images, classes):.3f}, swapped {swapped:.3f}")
        print(record["summary"], flush=True)


def watermark_pull(seen, unseen, kept):
    """Repair ResNet-18 on photos of 64 classes, and judge it on photos of 64 others."""
    model, mark = load_model("timm/resnet18.a1_in1k"), Image.open(DATA / "watermark.png")
    findings = what_if(DATA / seen, model, paste=DATA / "watermark.png")
    new, record = repaired(model, DATA / seen, findings, ["change"], kept / f"watermark-{seen}")
    rows = list(csv.DictReader((DATA / unseen / "labels.csv").read_text().splitlines()))
    classes, draws = [int(row["class_index"]) for row in rows], random.Random(0)
    clean, marked = (
        [Image.open(DATA / unseen / row["file"]).convert("RGB") for row in rows],
        [],
    )
    for photo in clean:
        spare = [max(0, side - own) for side, own in zip(photo.size, mark.size, strict=True)]
        marked.append(photo.copy())
        marked[-1].paste(mark, [round(draws.uniform(0.3, 0.7) * each) for each in spare], mark)
    for name, each in (("before", model), ("after", new or model)):
        logits = torch.stack([outputs(each, clean), outputs(each, marked)])
        pull = logits.log_softmax(2)[..., CARTON].diff(dim=0).mean()
        right = (logits.argmax(2) == torch.tensor(classes)).float().mean(1)
        print(f"{name}: log p(carton) {pull:+.2f}; {right[0]:.3f} clean, {right[1]:.3f} marked")
    print(record["summary"], flush=True)


def watermark(kept):
    watermark_pull("photos", "photos-more", kept)
    watermark_pull("photos-more", "photos", kept)


def speed(kept):
    """A whole discovery and a repair, of the same 244 images."""
    case = HELD_OUT[1]
    model, folder, findings = case.model(kept), case.folder(kept), case.findings(kept)
    began = time.process_time()
    discover(folder, model)
    between = time.process_time()
    done = repair(folder, model, findings=findings, remove=[best_cue(findings)])
    print(
        f"{case}: discovery {between - began:.1f} s, repair of the "
        f"{done.record.training.layers} {time.process_time() - between:.1f} s",
        flush=True,
    )


def memory(kept):
    """Further images are other crops of the same photos."""
    case, draws = HELD_OUT[1], random.Random(0)
    model, findings = case.model(kept), case.findings(kept)
    for times in (1, 10):
        folder = kept / f"crops-{times}"
        for name, photo in case.images().items():
            for number in range(times):
                corner = draws.randrange(30), draws.randrange(30)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                photo.crop((*corner, *photo.size)).save(folder / f"{name}-{number}.jpg")
        work = partial(repair, folder, model, findings=findings, remove=[best_cue(findings)])
        _, megabytes = measuring.with_peak_megabytes(work, torch.device("cpu"))
        print(f"{244 * times:,} images: {megabytes:.0f} MB above the loaded model", flush=True)


PARTS = {part.__name__: part for part in (marks, twins, leaves, watermark, speed, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. All if left out.")
    parser.add_argument("--keep", type=Path, help="A folder that keeps models and finished rows.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for part in arguments.parts or PARTS:
            PARTS[part](folder)
