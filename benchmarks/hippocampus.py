"""Train a small 3D segmenter of the hippocampus, and audit its maps on scans that it has not seen.

python benchmarks/hippocampus.py [--data FOLDER] [--steps 300] [--methods ...] [--out FOLDER]

FOLDER has `images` and `labels` from the Medical Segmentation Decathlon's fourth task. The first
seven scans train, and the rest are audited. With --out, the model and the report are kept.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.app import audit, predict
from gradsight.app.analyses.scorer import ScoreRow
from gradsight.models import InputSpec, Model
from gradsight.models.inputs.preprocessing import preprocess

SPEC = InputSpec(
    (40, 56, 40), 1, orientation="RAS", resize="none", spacing=(1, 1, 1), intensity="zscore"
)
LABELS = ["background", "anterior", "posterior"]
TRAINED_SCANS = 7
METHODS = [
    *("auto", "gradient", "input_x_gradient", "integrated_gradients", "guided_backprop", "gradcam")
]


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU())


class SmallUNet(nn.Module):
    """It gives its logits at half of the input's resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(block(1, 8, 2), block(8, 16))
        self.coarse = nn.Sequential(block(16, 32, 2), block(32, 32), block(32, 16))
        self.merge = block(32, 16)
        self.head = nn.Conv3d(16, len(LABELS), 1)

    def forward(self, scans: Tensor) -> Tensor:
        fine = self.fine(scans)
        coarse = F.interpolate(self.coarse(fine), scale_factor=2.0)
        logits: Tensor = self.head(self.merge(torch.cat([fine, coarse], 1)))
        return logits


def trained(names: Sequence[str], data: Path, steps: int) -> nn.Module:
    as_classes = replace(SPEC, intensity="stored", interpolation="nearest")
    scans = [preprocess(nibabel.load(data / "images" / name), SPEC)[0] for name in names]
    classes = [preprocess(nibabel.load(data / "labels" / name), as_classes)[0] for name in names]
    torch.manual_seed(0)
    network = SmallUNet()
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)

    def shifted(index: int) -> Tensor:
        pair = torch.cat([scans[index], classes[index]])
        return pair.roll(torch.randint(-3, 4, (3,)).tolist(), (1, 2, 3))

    for _ in range(steps):
        batch = torch.stack([shifted(n) for n in torch.randperm(len(names))[:2].tolist()])
        logits = F.interpolate(network(batch[:, :1]), SPEC.size, mode="trilinear")
        loss = F.cross_entropy(logits, batch[:, 1].long(), weight=torch.tensor([1.0, 2, 2]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def dice(model: Model, data: Path, name: str) -> float:
    """Compare the predicted hippocampus with the labelled one, on the file's own voxels."""
    found = np.isin(predict(data / "images" / name, model).mask, (1, 2))
    true = nibabel.load(data / "labels" / name).get_fdata() > 0
    return float(2 * (found & true).sum() / (found.sum() + true.sum()))


def scores(rows: Sequence[ScoreRow], method: str, benchmark: str) -> np.ndarray:
    found = [row.score for row in rows if (row.method, row.benchmark) == (method, benchmark)]
    return np.array(found, float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_data = Path(__file__).parents[2] / "shared/data/volumes"
    parser.add_argument("--data", type=Path, default=default_data)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    names = sorted(path.name for path in (given.data / "images").glob("*.nii.gz"))
    start = time.process_time()
    network = trained(names[:TRAINED_SCANS], given.data, given.steps)
    print(f"Trained on {TRAINED_SCANS} scans in {time.process_time() - start:.0f} CPU-seconds.")
    model = Model(network, LABELS, name="hippocampus", task="segmentation", input=SPEC)
    if given.out:
        model.save(given.out / "model")
    held_out = names[TRAINED_SCANS:]
    overlap = np.mean([dice(model, given.data, name) for name in held_out])
    print(f"Dice on {len(held_out)} other scans: {overlap:.2f}.", flush=True)

    start = time.process_time()
    found = audit(
        [given.data / "images" / name for name in held_out],
        model,
        methods=given.methods,
        benchmarks=["relevance_mass"],
        boxes=given.data / "labels",
        out=given.out and given.out / "audit",
    )
    print(f"Audited in {time.process_time() - start:.0f} CPU-seconds.\n")
    controls = [name for name, report in found.verdicts.items() if report.control]
    best_control = np.max([scores(found.rows, name, "relevance_gain") for name in controls], 0)
    print("| Map | Relevance gain | Scans above all controls | Mass on the labels | Failed gates |")
    print("|---|---|---|---|---|")
    for name, report in found.verdicts.items():
        gains = scores(found.rows, name, "relevance_gain")
        mass = scores(found.rows, name, "relevance_mass").mean()
        wins = f"{(gains > best_control).sum()} of {len(gains)}"
        failed = ", ".join(
            gate for gate, each in dict(report.gates).items() if each.verdict == "fail"
        )
        print(f"| {name} | {gains.mean():.3f} | {wins} | {mass:.0%} | {failed} |")


if __name__ == "__main__":
    main()
