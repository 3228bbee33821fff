"""Making a finding's change to the same images for both models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.app.analyses.compare.measured import ChangedPair, FindingTrials, ModelTrials
from gradsight.app.analyses.compare.record import ComparedImage
from gradsight.app.analyses.compare.side import ModelSide
from gradsight.app.analyses.compare.sides import Sides
from gradsight.app.analyses.drawing import input_picture
from gradsight.app.analyses.findings.applying import Changer, Versions
from gradsight.app.analyses.findings.change import Change, content_seed
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.observation import AFTER, Observation, flipped_by
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.whatif.stored import StoredFinding
from gradsight.app.datasets import Item
from gradsight.app.errors import AbandonedError, BusyError, UserError
from gradsight.app.imaging.reader import Prepared
from gradsight.app.runs.analysis import StageInput
from gradsight.app.service.further import ImageInputs
from gradsight.explain import Batch, Runner
from gradsight.explain.targets import weights_for
from gradsight.models import QuestionError

#: How many images a finding is tried on, and one that is forbidden. Each costs about four passes.
MOST_TRIALS, MOST_FORBIDDEN_TRIALS = 200, 2000
_MOST_HIDDEN = 0.1  # The share of the trials that may lie outside the new model's crop.
_AT_A_TIME = 16
_EXAMPLES, _EXAMPLE_SIDE = 2, 256

_Outputs = NDArray[np.float32]


@dataclass(frozen=True)
class _Host:
    """An image that is changed. With no label, it counts under the old model's prediction."""

    name: str  #: No other host has the same.
    item: Item  #: With the classes that it counts under.
    truths: tuple[int, ...]


@dataclass(frozen=True)
class _Trial:
    host: _Host
    old: Versions
    new: Versions


@dataclass
class _Tally:
    """One finding's trials so far."""

    old: list[Observation] = field(default_factory=list)
    new: list[Observation] = field(default_factory=list)
    hidden: int = 0  #: The changes that only the old model could be shown.
    unanswered: int = 0  #: The changed images on which only the new model fails.
    left_out: str | None = None  #: Why the latest image was left out.
    examples: list[tuple[bool, ChangedPair]] = field(default_factory=list)

    def obstacle(self) -> str | None:
        tried = len(self.new) + self.hidden + self.unanswered
        if self.unanswered:
            return f"The new model gives no finite answer on {self.unanswered} of {tried} trials."
        if self.hidden > _MOST_HIDDEN * tried:
            return f"It lies outside the new model's crop of {self.hidden} of {tried} images."
        return None if self.new else f"No image could be tested. {self.left_out or ''}".strip()


class PairedTrials:
    """Tries findings on a run's images, as a what-if of each model with this seed would.

    Use it from any thread but the device's.
    """

    def __init__(self, sides: Sides, run: StageInput, seed: int) -> None:
        self._old, self._new = sides
        self._labels, self._run, self._seed = sides.labels, run, seed
        self._places = {name: place for place, name in enumerate(sides.names)}
        self._is_classifier = bool(self._new.served.true_classes)
        self._plain: dict[tuple[ModelSide, str], Tensor] = {}
        images: list[ComparedImage] = list(run.artefacts())
        self._items = list(map(self._grouped, run.items, images))
        self._hosts = self._hosts_among(images)
        self.examples: dict[str, list[ChangedPair]] = {}  #: By the findings' ids.

    def tried(self, finding: StoredFinding, most: int) -> FindingTrials:
        """Try a finding on up to `most` images. One that cannot be tried says why."""
        assert finding.id is not None
        tally, change = _Tally(), None
        try:
            change = finding.restored()
            favoured = self._favoured(change)
            changers = self._changers(change)
        except UserError as error:
            obstacle: str | None = str(error)
        else:
            change = changers[-1].change  # A swap has now settled on its regions.
            # The control of a cue's own class could cover the real one.
            hosts = [host for host in self._hosts if favoured not in host.item.truths][:most]
            trials = self._trials(finding.id, changers, hosts, tally)
            while some := list(islice(trials, _AT_A_TIME)):
                self._run.on_device(partial(self._observe, some, favoured, tally))
            self.examples[finding.id] = [pair for _, pair in tally.examples]
            obstacle = tally.obstacle()
        old, new = self._as_trials(self._old, tally.old), self._as_trials(self._new, tally.new)
        return FindingTrials(finding.id, change, old, new, obstacle)

    def _grouped(self, item: Item, image: ComparedImage) -> Item:
        if item.truth is None and self._is_classifier and image.old.predicted is not None:
            return replace(item, truth=self._places[image.old.predicted])
        return item

    def _hosts_among(self, images: Sequence[ComparedImage]) -> list[_Host]:
        """Choose the images that both models can judge, with no copies, in the seed's order."""
        hosts, names = dict[str, _Host](), set[str]()
        for image, item, labelled in zip(images, self._items, self._run.items, strict=True):
            is_known = all(map(self._is_shared, item.truths))
            if image.sha256 and image.sha256 not in hosts and is_known and not image.old.error:
                name = f"{item.name} ({image.sha256[:8]})" if item.name in names else item.name
                names.add(name)
                hosts[image.sha256] = _Host(name, item, labelled.truths)

        def draw(sha256: str) -> float:
            return np.random.default_rng([content_seed(self._seed, sha256), 1]).random()

        return [hosts[sha256] for sha256 in sorted(hosts, key=draw)]

    def _is_shared(self, place: int) -> bool:
        return all(side.model.own_class(place) is not None for side in (self._old, self._new))

    def _favoured(self, change: Change) -> int | None:
        if not (self._is_classifier and isinstance(change, Paste) and change.favours):
            return None
        place = self._labels.find(f"label:{change.favours}")
        if place is None and change.favours in self._labels:
            return None  # Several classes have that name, so every class is watched.
        if place is None or not self._is_shared(place):
            raise UserError(f"It is a cue of {change.favours!r}, which not both models have.")
        return place

    def _changers(self, change: Change) -> list[Changer]:
        """Make one for each model, or one for both if they take the same inputs."""
        if isinstance(change, Swap):
            self._new.served.require_classifier(
                "A swap is between classes, so it needs a classifier"
            )
        old, new = self._old.served, self._new.served
        models = [new] if old.reader.spec == new.reader.spec else [old, new]
        changers = [Changer(served, change, self._seed) for served in models]
        for changer in changers:
            changer.take_items([self._items[n] for n in changer.positions(self._items)])
        return changers

    def _trials(
        self, about: str, changers: Sequence[Changer], hosts: Sequence[_Host], tally: _Tally
    ) -> Iterator[_Trial]:
        for done, host in enumerate(hosts):
            self._run.advance(about, done, len(hosts))
            try:
                versions = [changer.versions(host.item) for changer in changers]
            except (UserError, OSError) as error:
                tally.left_out = str(error)
                continue
            old, new = versions[0], versions[-1]
            if old.skipped or new.skipped:
                tally.left_out = new.skipped or old.skipped
                tally.hidden += not old.skipped
            elif new.toward is None or self._is_shared(new.toward):
                yield _Trial(host, old, new)

    def _observe(self, trials: Sequence[_Trial], favoured: int | None, tally: _Tally) -> None:
        hosts = [trial.host for trial in trials]
        of_old = self._outputs(self._old, hosts, [trial.old for trial in trials])
        of_new = self._outputs(self._new, hosts, [trial.new for trial in trials])
        for trial, old, new in zip(trials, of_old, of_new, strict=True):
            if not np.isfinite(old).all():
                tally.left_out = "The old model gives no finite answer."
            elif not np.isfinite(new).all():
                tally.unanswered += 1
            else:
                tally.old.append(_observation(self._old, trial.host, trial.old, old, favoured))
                tally.new.append(_observation(self._new, trial.host, trial.new, new, favoured))
                self._keep_example(trial, tally)

    def _outputs(
        self, side: ModelSide, hosts: Sequence[_Host], versions: Sequence[Versions]
    ) -> list[_Outputs]:
        """Give each image's (3, K) outputs, which are NaN where the model raises."""
        shares_passes = self._is_classifier and not side.served.model.inputs
        if shares_passes or len(hosts) == 1:
            try:
                if self._is_classifier:
                    return self._logits(side, hosts, versions)
                return [_numbers(side, hosts[0].item, versions[0])]
            except (AbandonedError, BusyError):
                raise
            except Exception as error:
                if not isinstance(error, QuestionError):
                    side.served.try_out()  # If this raises too, the device has failed.
                if len(hosts) == 1:
                    return [np.full((3, 1), np.nan, np.float32)]
        pairs = zip(hosts, versions, strict=True)
        return [self._outputs(side, [host], [each])[0] for host, each in pairs]

    def _logits(
        self, side: ModelSide, hosts: Sequence[_Host], versions: Sequence[Versions]
    ) -> list[_Outputs]:
        """Run the arms. An image as it is is run once, however many findings are tried on it."""
        runner = _runner(side, hosts[0].item)
        plain = {id(each.before): (side, h.name) for h, each in zip(hosts, versions, strict=True)}
        logits = {key: self._plain[name] for key, name in plain.items() if name in self._plain}
        arms = {id(arm): arm.tensor for each in versions for arm in _arms(each)}
        if new := [key for key in arms if key not in logits]:
            inputs = torch.stack([arms[key] for key in new])

            def some(rows: range) -> Tensor:
                return runner.logits(runner.place(inputs[rows.start : rows.stop])).float().cpu()

            rows = torch.cat(list(runner.in_chunks(len(inputs), inputs, some)))
            logits.update(zip(new, rows, strict=True))
        self._plain.update((name, logits[key].clone()) for key, name in plain.items())
        return [torch.stack([logits[id(arm)] for arm in _arms(each)]).numpy() for each in versions]

    def _keep_example(self, trial: _Trial, tally: _Tally) -> None:
        """Keep the first trials, until there are some in which a model's answer flips."""
        flips = self._is_classifier and any(
            flipped_by(AFTER, seen[-1].outputs(), independent=_is_independent(side))
            for side, seen in ((self._old, tally.old), (self._new, tally.new))
        )
        if sum(flipped >= flips for flipped, _ in tally.examples) < _EXAMPLES:
            spec = self._new.served.reader.spec
            control, changed = (
                input_picture(arm.tensor, spec, _EXAMPLE_SIDE) for arm in _arms(trial.new)[1:]
            )
            tally.examples.append((flips, ChangedPair(trial.host.name, control, changed)))
            tally.examples = sorted(tally.examples, key=lambda each: not each[0])[:_EXAMPLES]

    def _as_trials(self, side: ModelSide, observations: list[Observation]) -> ModelTrials:
        return ModelTrials(
            observations,
            side.names if self._is_classifier else None,
            independent=_is_independent(side),
            has_origin=side.served.model.task != "regression",
        )


def _arms(versions: Versions) -> tuple[Prepared, Prepared, Prepared]:
    assert versions.control is not None
    assert versions.after is not None
    return versions.before, versions.control, versions.after


def _runner(side: ModelSide, item: Item) -> Runner:
    return ImageInputs.of_item(side.served, item).runner(side.served)


def _numbers(side: ModelSide, item: Item, versions: Versions) -> _Outputs:
    """Follow the one number of a task that is not classification through the three arms."""
    subject = side.scorer.subjects.subject(item, versions.before)
    runner = subject.runner(_runner(side, item))
    rows = [Batch(runner, arm.tensor[None]).logits().float().cpu() for arm in _arms(versions)]
    weights = weights_for([subject.target], rows[0])[0]
    return (torch.cat(rows) @ weights)[:, None].numpy()


def _observation(
    side: ModelSide, host: _Host, versions: Versions, outputs: _Outputs, favoured: int | None
) -> Observation:
    toward = favoured if versions.toward is None else versions.toward
    before, control, after = outputs
    return Observation(
        host.name,
        before,
        control,
        after,
        truths=side.model.own_classes(host.truths),
        toward=None if toward is None else side.model.own_class(toward),
        source=versions.source,
    )


def _is_independent(side: ModelSide) -> bool:
    return side.served.model.activation == "sigmoid"
