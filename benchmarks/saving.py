"""Whether networks survive `Model.save`, and a load in a process that lacks their code.

    python benchmarks/saving.py [NAME...]

That process can import neither the networks' file, nor timm or transformers. Its outputs for three
batch sizes and its maps of a photo are compared with the live model's.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from gradsight.app import explain
from gradsight.app.samples import SAMPLES
from gradsight.models import Model, ModelError, load_model

METHODS = ("gradient", "auto", "gradcam")


def results(model):
    found = {"sha256": model.sha256, "labels": list(model.labels)}
    for count in (1, 2, 5):
        shape = (count, model.input.channels, *model.input.trial_size)
        images = torch.randn(shape, generator=torch.Generator().manual_seed(count))
        with torch.no_grad():
            found[f"batch of {count}"] = model.network(images).tolist()
    question = {"reference": SAMPLES["coffee"]} if model.task == "embedding" else {}
    for method in METHODS:
        shown = explain(SAMPLES["cat"], model, method=method, sign="signed", **question)
        found[method] = shown.map.tolist()
    return found


def load_all(folders):
    sys.modules.update(dict.fromkeys(["timm", "transformers", "support"]))
    for folder in map(Path, folders):
        (folder / "loaded.json").write_text(json.dumps(results(load_model(folder))))


def distance(own, other):
    own, other = np.array(own), np.array(other)
    return np.linalg.norm(own - other) / (np.linalg.norm(own) + 1e-30)


def main(names):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.saveable import LIBRARIES, QUICK, SQUASH, seeded

    cases, saved = QUICK | LIBRARIES, {}
    with tempfile.TemporaryDirectory() as root:
        for name in names or cases:
            build, keywords = cases[name]
            model = Model(seeded(build), **{"input": SQUASH, **keywords})
            began = time.process_time()
            try:
                folder = model.save(Path(root, name)).parent
            except ModelError as error:
                print(f"{name}: {error}")
                continue
            saved[folder] = time.process_time() - began, results(model)
        subprocess.run([sys.executable, __file__, "--load", *saved], check=True)
        for folder, (seconds, live) in saved.items():
            loaded = json.loads((folder / "loaded.json").read_text())
            same = all(live.pop(key) == loaded[key] for key in ("sha256", "labels"))
            errors = {key: distance(live[key], loaded[key]) for key in live}
            worst = max(errors, key=errors.get)
            blank = [method for method in METHODS if not np.any(live[method])]
            print(
                f"{folder.name:32} saved in {seconds:4.1f} s, weights and labels "
                f"{'equal' if same else 'DIFFER'}, largest error {errors[worst]:.0e} ({worst})"
                + (f", NO EVIDENCE from the all-zero maps of {', '.join(blank)}" if blank else "")
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--load"]:
        load_all(sys.argv[2:])
    else:
        main(sys.argv[1:])
