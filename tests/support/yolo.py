"""A small detector in YOLO's form, trained on drawn shapes, and a plain decoder of its output."""

from functools import cache

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn

from support.exports import exported

SIDE, STRIDE = 64, 8
NAMES = ["disc", "square"]


def drawn(shapes, size=(SIDE, SIDE)):
    """A picture of shapes, each a class and a box."""
    picture = Image.new("RGB", size, (114, 114, 114))
    pen = ImageDraw.Draw(picture)
    for kind, (left, top, right, bottom) in shapes:
        draw = pen.rectangle if kind else pen.ellipse
        draw((left, top, right - 1, bottom - 1), (40, 60, 230) if kind else (240, 200, 30))
    return picture


def scene(generator):
    """Two or three shapes, each in a quarter of its own."""
    shapes = []
    for quarter in generator.permutation(4)[: generator.integers(2, 4)]:
        side = generator.integers(14, 22)
        left, top = 32 * np.array(divmod(quarter, 2)) + generator.integers(2, 30 - side, 2)
        shapes.append((int(generator.integers(2)), (left, top, left + side, top + side)))
    return shapes


def as_tensor(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def unit(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Yolo(nn.Module):
    """Returns (N, 4 + 2, 64) and its feature maps, as a live YOLO does."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 8, 2), unit(8, 12, 2), unit(12, 16, 2))
        self.deep, self.neck = unit(16, 16, 2), unit(32, 24)
        self.head = nn.Conv2d(24, 4 + len(NAMES), 1)
        cells = torch.arange(SIDE // STRIDE) + 0.5
        self.register_buffer("anchors", torch.cartesian_prod(cells, cells).flip(1).T.clone())

    def forward(self, images):
        fine = self.stem(images)
        coarse = F.interpolate(self.deep(fine), scale_factor=2)
        grid = self.head(self.neck(torch.cat([fine, coarse], 1)))
        before, after, logits = grid.view(images.shape[0], 6, -1).split(2, 1)
        low, high = self.anchors - before, self.anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * STRIDE
        return torch.cat([boxes, logits.sigmoid()], 1), [grid]


class Ending(nn.Module):
    """A detector with another ending."""

    def __init__(self, model, ending):
        super().__init__()
        self.model, self.ending = model, ending

    def forward(self, images):
        return self.ending(self.model(images)[0])


def best_rows(anchors):
    """The ten best anchors as (N, 10, 6), as a detector that needs no suppression gives them."""
    rows = anchors.transpose(1, 2)
    scores, classes = rows[..., 4:].max(-1, keepdim=True)
    corners = [rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2]
    rows = torch.cat([*corners, scores, classes.float()], -1)
    return rows.gather(1, scores.topk(10, 1).indices.expand(-1, -1, 6))


@cache
def trained():
    generator = np.random.default_rng(0)
    scenes = [scene(generator) for _ in range(256)]
    images = torch.stack([as_tensor(drawn(shapes)) for shapes in scenes])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Yolo()
        wanted = torch.stack([_targets(shapes, network.anchors * STRIDE) for shapes in scenes])
        optimiser = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=250)
        for _ in range(250):
            some = torch.randint(len(images), (16,))
            found, truth = network(images[some])[0], wanted[some]
            inside = truth[:, 4:].sum(1, keepdim=True)
            misplaced = ((found - truth)[:, :4].abs() * inside).sum() / inside.sum()
            loss = misplaced / 32 + 4 * F.binary_cross_entropy(found[:, 4:], truth[:, 4:])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return network.eval()


def _targets(shapes, anchors):
    targets = torch.zeros(6, anchors.shape[1])
    for kind, (left, top, right, bottom) in shapes:
        box = torch.tensor([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
        near = ((anchors - box[:2, None]).abs() < 7).all(0)
        targets[:4, near] = box[:, None].float()
        targets[4 + kind, near] = 1
    return targets


def export(path, ending=lambda anchors: anchors, **metadata):
    """Write the detector with the metadata of Ultralytics's exports."""
    exported(Ending(trained(), ending).eval(), path, (1, 3, SIDE, SIDE), opset_version=17)
    model = onnx.load(path)
    usual = {"task": "detect", "names": dict(enumerate(NAMES)), "imgsz": [SIDE, SIDE], "stride": 8}
    onnx.helper.set_model_props(model, {k: str(v) for k, v in (usual | metadata).items() if v})
    onnx.save(model, path)
    return path


def overlap(a, b):
    width, height = (max(0, min(a[n + 2], b[n + 2]) - max(a[n], b[n])) for n in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (areas - width * height)


def decoded(anchors, most=0.7):
    """Greedy suppression of one image's (4 + classes, anchors), as (score, class, box)."""
    kept = []
    for x, y, width, height, *scores in sorted(anchors.T.tolist(), key=lambda row: -max(row[4:])):
        score, box = max(scores), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        kind = scores.index(score)
        if score > 0.25 and all(k != kind or overlap(box, other) <= most for _, k, other in kept):
            kept.append((score, kind, box))
    return kept
