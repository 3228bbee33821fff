"""The least training that removes some findings: the last layer first, and more only if needed."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.evidence import weigh
from gradsight.app.analyses.repair.choosing import Chooser
from gradsight.app.analyses.repair.measuring import MeasuredSplit
from gradsight.app.analyses.repair.pace import Pace, TrainingProgress
from gradsight.app.analyses.repair.pairs import PairMaker, in_batches
from gradsight.app.analyses.repair.saved import SavedWork
from gradsight.app.analyses.repair.splits import ImageFacts, Splits
from gradsight.app.analyses.repair.training_record import Attempt, Layers, Training
from gradsight.app.datasets import Item
from gradsight.app.service.served import ServedModel
from gradsight.explain.cues.evidence import MIN_SHARE
from gradsight.explain.training.fitting import Fitter
from gradsight.explain.training.last_layer import LastLayer
from gradsight.explain.training.objective import Objective
from gradsight.explain.training.trainee import Trainee, as_classes
from gradsight.explain.training.tuning import STRENGTH, Tuner
from gradsight.models.errors import some

_T = TypeVar("_T")
#: The best model of one depth: the fields of its `Attempt`, its `weights`, and its `logits` on the
#: choosing images. It is a plain dict so that it can be saved.
_Candidate = dict[str, Any]

_TRAINING_DRAWS, _CHOOSING_DRAWS = 2, 4  # Of each finding, on each image.
_FEWEST_TO_TEACH = 3  # Training images with a class, and without it.
_FEWEST_AN_EPOCH, _MOST_AN_EPOCH = 160, 1024  # Images. A small folder is gone through again.
_MOST_EPOCHS = 24
_PATIENCE = 6  # Epochs in a row that are no better, after which gradient descent stops.
_LATER_SHARE = 0.25  # Of the layers: a ResNet-18's last stage, or a ViT's last three blocks.
_CLEAR_GAIN = 0.9  # A deeper repair that also falls short must cut the loss to this share.
_WORDS: dict[Layers, str] = {
    "last_layer": "the last layer",
    "later_stages": "the later stages",
    "all_layers": "all layers",
}


@dataclass(frozen=True)
class Trained:
    record: Training
    #: The repaired copy, with its `network` and `state_dict()`. None if there is no repair.
    trainee: Trainee | None = None


def trainee_of(served: ServedModel) -> Trainee:
    """Copy a model to train it, on its device's thread, or raise with the reason why not."""
    served.require_classifier("A repair trains on classes, so it needs a classifier")
    device = served.runner.place(torch.empty(0)).device
    mixes_images = any(finding.kind == "batch" for finding in served.findings)
    return Trainee(served.model.network, served.samples()[:1], device, singly=mixes_images)


def last_layer_passes(findings: int) -> int:
    """Count the model passes that a training image costs if the last layer is enough."""
    return 1 + 2 * _TRAINING_DRAWS * findings


class Trainer:
    """Repairs a copy of a model. It runs off the device's thread, and sends work `on_device`.

    `changes` are the findings to remove, by id. `facts` and `splits` go by position in `items`.
    `folder` is the trainer's own. Run again with it after a kill, this ends at the same weights.
    """

    def __init__(
        self,
        served: ServedModel,
        changes: Mapping[str, Change],
        items: Sequence[Item],
        facts: Mapping[int, ImageFacts],
        splits: Splits,
        *,
        seed: int,
        folder: Path,
        on_device: Callable[[Callable[[], Any]], Any],
        on_progress: Callable[[TrainingProgress], object] = lambda _: None,
    ) -> None:
        self._labels, self._changes, self._seed = served.labels, changes, seed
        self._run, self._on_progress = on_device, on_progress
        used = [[facts[n] for n in part] for part in (splits.train, splits.choose)]
        key = seed, served.identity.sha256, used, [each.stored() for each in changes.values()]
        self._saved = SavedWork(folder, hashlib.sha256(repr(key).encode()).hexdigest()[:16])
        maker = partial(PairMaker, served, list(changes.values()), items, facts, seed=seed)
        self._train = MeasuredSplit("train", maker(splits.train), _TRAINING_DRAWS, self._saved)
        choosing = maker(splits.choose, lender=self._train.maker)
        self._choose = MeasuredSplit("choose", choosing, _CHOOSING_DRAWS, self._saved)
        self._objective = _objective(served, changes, used[0])
        self._trainee = self._on_device(trainee_of, served)
        self._layer = self._on_device(LastLayer.find, self._trainee, served.samples())

    def train(self) -> Trained:
        """Repair, or say why not. `LostImagesError` names an image that can no longer be used."""
        self._measure()
        if reason := self._obstacle():
            return self._ended(reason)
        columns = ((as_classes(each.outputs), each.truths, each.toward) for each in self._choose)
        original, truths, toward = map(torch.cat, zip(*columns, strict=True))
        chooser = Chooser(self._objective, self._labels, self._changes, original, truths, toward)
        attempts: list[Attempt] = []
        best: _Candidate = {}
        for layers, names in self._depths().items():
            if layers == "last_layer" and self._layer:
                found = self._saved.once(layers, partial(self._fitted, self._layer, chooser))
            else:
                found = self._saved.once(layers, partial(self._tuned, layers, names, chooser))
            found["shortfall"] = chooser.shortfall(found["logits"])
            attempts.append(Attempt.model_validate(found))
            needed = _CLEAR_GAIN if found["shortfall"] else 1
            if not best or found["loss"] < needed * best["loss"]:
                best = found
                self._on_device(self._trainee.load, best["weights"])
            if found["shortfall"] is None:
                break
        return self._concluded(chooser, best, attempts)

    def _on_device(self, work: Callable[..., _T], *arguments: object) -> _T:
        result: _T = self._run(partial(work, *arguments))
        return result

    def _measure(self) -> None:
        def features_and_outputs(views: Tensor) -> tuple[Tensor, Tensor]:
            if self._layer:
                return self._on_device(self._layer.measure, views)
            return torch.empty(*views.shape[:2], 0), self._on_device(self._trainee.logits, views)

        splits = self._train, self._choose
        total = sum(len(split.maker.positions) for split in splits)
        pace = Pace(self._on_progress, "measuring the pairs", total, sum(s.done() for s in splits))
        for split in splits:
            split.measure(features_and_outputs, pace)

    def _obstacle(self) -> str | None:
        """Say why nothing should be trained, if that is so."""
        verdicts = []
        for number, (name, change) in enumerate(self._changes.items()):
            evidence = weigh(
                chain(self._train.observations(number), self._choose.observations(number)),
                self._labels,
                independent=self._objective.independent,
                least_share=change.least_share or MIN_SHARE,
                reversible=True,
            )
            if not evidence.images:
                why = self._train.maker.unsuited.get(number, "Give some of another class.")
                return f"{name} cannot be tested on any of these images. {why}"
            verdicts.append(evidence.verdict()[0])
        if set(verdicts) == {"no_effect"}:
            return (
                f"On these images the model is shown not to rely on {some(self._changes)}, so "
                "there is nothing to remove."
            )
        if not self._depths():
            return f"Its last layer is not linear, and {self._lacking()}."
        return None

    def _depths(self) -> dict[Layers, list[str]]:
        """Name the parameters of each depth that may be tried. Each has all those before it."""
        if not self._objective.taught.all():
            return {"last_layer": self._layer.names} if self._layer else {}
        last = self._layer.names if self._layer else self._trainee.last_parameters(0)
        later = list(dict.fromkeys([*self._trainee.last_parameters(_LATER_SHARE), *last]))
        depths: dict[Layers, list[str]] = {"last_layer": last}
        if len(last) < len(later) < len(self._trainee.depths):
            depths["later_stages"] = later
        if len(last) < len(self._trainee.depths):
            depths["all_layers"] = list(self._trainee.depths)
        return depths

    def _fitted(self, layer: LastLayer, chooser: Chooser) -> _Candidate:
        """Fit the last layer at each strength, and take the fit with the least loss."""
        blocks = partial(self._train.blocks, self._objective)
        fitter = self._on_device(Fitter, layer, self._objective, blocks)
        held_out = partial(self._choose.blocks, self._objective)
        fits = fitter.fits(held_out)
        pace = Pace(self._on_progress, "training the last layer", fitter.count)
        best: _Candidate = {}
        while fit := self._on_device(next, fits, None):
            parts = (block.logits(fit.update) for block in held_out())
            logits = self._on_device(lambda each: torch.cat(list(each)), parts)
            if (loss := chooser.loss(logits)) < best.get("loss", math.inf) or not best:
                weights = self._on_device(layer.updated, fit.update)
                best = {"layers": "last_layer", "loss": loss, "weights": weights, "logits": logits}
                best |= {"strength": fit.strength, "restraint": fit.restraint}
            pace.advance(1)
        return best

    def _tuned(self, layers: Layers, names: list[str], chooser: Chooser) -> _Candidate:
        """Find the epoch of gradient descent with the least loss, and put the network back."""
        trainee, saved_as = self._trainee, f"{layers}-epoch"
        start = self._on_device(trainee.weights, names)
        tuner = self._on_device(Tuner, trainee, names, self._objective)
        epoch, best = 0, _Candidate()
        if self._saved.has(saved_as):
            epoch, best, state = self._saved.load(saved_as)
            self._on_device(tuner.restore, state)
        size = min(max(len(self._train.maker.positions), _FEWEST_AN_EPOCH), _MOST_AN_EPOCH)
        pace = Pace(
            self._on_progress, f"training {_WORDS[layers]}", size * _MOST_EPOCHS, size * epoch
        )
        while epoch < min(_MOST_EPOCHS, best.get("last_epoch", 1)):
            self._run_epoch(tuner, epoch, size, pace)
            epoch += 1
            self._on_device(tuner.swap_in_averages)
            pairs = self._choose.pairs()
            logits = torch.cat([self._on_device(trainee.logits, each.views) for each in pairs])
            if (loss := chooser.loss(logits)) < best.get("loss", math.inf) or not best:
                weights = self._on_device(trainee.weights, names)
                best = {"layers": layers, "loss": loss, "weights": weights, "logits": logits}
                best |= {"strength": STRENGTH, "epochs": epoch}
                # Learning to tell the classes apart anew begins with a stretch of no gain.
                patience = 2 * _PATIENCE if chooser.confused(logits) else _PATIENCE
                best["last_epoch"] = epoch + patience
            elif best["last_epoch"] - epoch < _PATIENCE / 2:  # Smaller steps get the last tries.
                tuner.slow_down()
            self._on_device(tuner.swap_in_averages)
            self._saved.save(saved_as, (epoch, best, self._on_device(tuner.state)))
        self._on_device(trainee.load, start)
        return best

    def _run_epoch(self, tuner: Tuner, epoch: int, size: int, pace: Pace) -> None:
        """Train on pairs that are drawn anew, of one finding after another."""
        maker = self._train.maker
        shuffled = np.random.default_rng([self._seed % 2**64, epoch]).permutation(maker.positions)
        batches = in_batches(np.resize(shuffled, size).tolist())
        for draw, batch in enumerate(batches, epoch * len(batches)):
            pairs = maker.pairs(batch, [draw])
            self._on_device(tuner.step, pairs.views, pairs.truths)
            pace.advance(len(batch))

    def _concluded(self, chooser: Chooser, best: _Candidate, attempts: list[Attempt]) -> Trained:
        ids, tried = some(self._changes), _WORDS[attempts[-1].layers]
        limit = (
            "" if self._objective.taught.all() else f" No more is trained, since {self._lacking()}."
        )
        if confused := chooser.confused(best["logits"]):
            return self._ended(
                f"Without {ids}, the model cannot tell {confused}, even after training {tried}. "
                f"It finds nothing else in these images that tells the classes apart.{limit}",
                attempts,
            )
        if best["loss"] >= chooser.loss(chooser.original):
            return self._ended(
                f"Training {tried} did no better under {ids} than the model does now, on images "
                f"that it did not train on.{limit}",
                attempts,
            )
        words = _WORDS[best["layers"]]
        if best["shortfall"]:
            reason = f"Training {words} did best, though {best['shortfall']}.{limit}"
        elif len(attempts) > 1:
            first = attempts[0].shortfall
            reason = f"It took training {words}. With the last layer alone, {first}."
        else:
            reason = "Training the last layer was enough."
        record = self._ended(reason, attempts).record
        record.layers, record.parameters = best["layers"], list(best["weights"])
        return Trained(record, self._trainee)

    def _ended(self, reason: str, attempts: Sequence[Attempt] = ()) -> Trained:
        kept = int((~self._objective.taught).sum())
        return Trained(Training(reason=reason, attempts=list(attempts), kept_classes=kept))

    def _lacking(self) -> str:
        taught = self._objective.taught.tolist()
        names = [f"“{label}”" for label, has in zip(self._labels, taught, strict=True) if not has]
        return (
            f"training other layers could spoil the classes that the images do not teach "
            f"({some(names, 3)}); give at least {2 * _FEWEST_TO_TEACH} images of each class"
        )


def _objective(
    served: ServedModel, changes: Mapping[str, Change], training: Sequence[ImageFacts]
) -> Objective:
    counts = Counter(each for facts in training for each in set(facts.classes))
    most = len(training) - _FEWEST_TO_TEACH
    taught = [_FEWEST_TO_TEACH <= counts[each] <= most for each in range(len(served.labels))]
    return Objective(
        independent=served.model.activation == "sigmoid",
        taught=torch.tensor(taught),
        fits_unchanged=not any(isinstance(change, Paste) for change in changes.values()),
    )
