"""Each feature through each way in, as a multiple of its bare passes.

python benchmarks/width.py                                 everything
python benchmarks/width.py --only audit --ways Python HTTP  some cells

The bare passes are the images that a feature sends through the plain network, forward and
backward, at that network's best rate. A plan can bring a multiple under 1. Every way in is warm,
and runs in this process, so no figure has the imports that `start_up.py` measures. The command
loads its model each time. A scan has a quarter of a photo's width and height, at most 512, and
`SLICES` slices. `sources.py` times S3. To measure another feature, add a line to `FEATURES`.
"""

import argparse
import contextlib
import copy
import gzip
import io
import itertools
import json
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import httpx2
import measuring
import nibabel
import numpy as np
import pyarrow
import pyarrow.parquet
import tifffile
import torch
import uvicorn
from PIL import Image
from seeded import BANDS, seeded_age_model, seeded_bands_model, seeded_model, seeded_scan_model

from gradsight import app
from gradsight.app import cli
from gradsight.app.commands.flags import NOT_PASSED
from gradsight.app.samples import SAMPLES
from gradsight.explain import compute_gradients
from gradsight.models import Model, load_model

CPU = torch.device("cpu")
SIDE = 112
SMALL, LARGE = (500, 375), (4000, 3000)
SLICES = 100
#: Architectures of timm on which nothing was tuned, with their arguments and their photos' size.
NETWORKS = {"pit_ti_224": ({"img_size": SIDE}, SMALL), "ghostnet_100": ({}, LARGE)}


@dataclass(frozen=True)
class Call:
    """One call's name in each way in."""

    python: str
    command: str | None
    route: str = "evaluations"
    analysis: str | None = None  #: Set for a call on many photos.
    has_old_model: bool = False


PREDICT = Call("predict", None, "predict")
EXPLAIN = Call("explain", "explain", "saliency")
EXPLAIN_MANY = Call("explain_many", "explain", analysis="maps")
EVALUATE = Call("evaluate", "evaluate", analysis="scores")
AUDIT = Call("audit", "audit", analysis="audit")
WHAT_IF = Call("what_if", "whatif", analysis="whatif")
DISCOVER = Call("discover", "discover", analysis="discover")
REPAIR = Call("repair", "repair", analysis="repair")
COMPARE = Call("compare", "compare", analysis="compare", has_old_model=True)


@dataclass(frozen=True)
class Feature:
    call: Call
    options: dict[str, Any] = field(default_factory=dict)
    photos: int = 1  #: A quarter as many large ones, so that the run stays short.
    make_model: Callable[..., str] = seeded_model
    pack: Callable[[Path], Path] | None = None  #: Makes one file of the folder of photos.

    def has_way(self, way: str) -> bool:
        """A prediction has no command, and a server takes Parquet only by a URL."""
        lacks = {"Command": self.call.command is None, "HTTP": self.pack is as_parquet}
        return not lacks.get(way, False)

    def keywords(self, models: Sequence[object]) -> dict[str, Any]:
        new, old = models
        against = {"against": old} if self.call.has_old_model else {}
        return {"model": new, **against, **self.options}

    def run(self, calls: object, photos: Path, models: Sequence[object]) -> object:
        return getattr(calls, self.call.python)(photos, **self.keywords(models))


def as_zip(folder: Path) -> Path:
    return Path(shutil.make_archive(str(folder), "zip", folder))


def as_shard(folder: Path) -> Path:
    return Path(shutil.make_archive(str(folder), "tar", folder))


def as_parquet(folder: Path) -> Path:
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in folder.iterdir()]
    file = folder.with_suffix(".parquet")
    pyarrow.parquet.write_table(pyarrow.table({"image": images}), file)
    return file


HIDING = {"id": "corner", "change": {"kind": "hide", "box": [0, 0, 0.5, 0.5]}}
FEATURES = {
    "predict": Feature(PREDICT),
    "auto": Feature(EXPLAIN),
    "erase": Feature(EXPLAIN, {"erase": [[50, 50, 300, 250]], "fill": "road"}),
    "lime": Feature(EXPLAIN, {"method": "lime", "params": {"samples": 100, "segments": 20}}),
    "xrai": Feature(EXPLAIN, {"method": "xrai", "params": {"steps": 16}}),
    "tiles": Feature(EXPLAIN, {"tiles": True}),
    "maps": Feature(EXPLAIN_MANY, photos=16),
    "zip": Feature(EXPLAIN_MANY, photos=16, pack=as_zip),
    "shard": Feature(EXPLAIN_MANY, photos=16, pack=as_shard),
    "parquet": Feature(EXPLAIN_MANY, photos=16, pack=as_parquet),
    "scan": Feature(EXPLAIN, make_model=seeded_scan_model),
    "scan_maps": Feature(EXPLAIN_MANY, photos=4, make_model=seeded_scan_model),
    "bands": Feature(EXPLAIN, make_model=seeded_bands_model),
    "inputs": Feature(EXPLAIN, {"inputs": {"age": 70}}, make_model=seeded_age_model),
    "inputs_maps": Feature(EXPLAIN_MANY, {"inputs": {"age": 70}}, 16, seeded_age_model),
    "deletion": Feature(EVALUATE, {"benchmarks": ["deletion"]}, photos=4),
    "audit": Feature(AUDIT, {"methods": ["gradient"]}, photos=2),
    "what_if": Feature(WHAT_IF, {"transform": "sharpness"}, photos=16),
    "discover": Feature(DISCOVER, photos=12),
    "repair": Feature(REPAIR, {"findings": HIDING, "remove": ["corner"]}, photos=36),
    "compare": Feature(COMPARE, photos=8),
}


class Ways:
    """The ways in to a model and an older one. Each takes a feature, and a photo or a folder."""

    def __init__(self, sources: list[str], url: str, scratch: Path) -> None:
        self._sources, self.models = sources, [load_model(source) for source in sources]
        self._names = [model.name for model in self.models]
        self._client, self._http = (
            app.Client(url),
            httpx2.Client(base_url=f"{url}/v1/", timeout=600),
        )
        self._outs = (scratch / f"out-{number}" for number in itertools.count())

    def python(self, feature: Feature, photos: Path) -> None:
        _use(feature.run(app, photos, self.models))

    def client(self, feature: Feature, photos: Path) -> None:
        _use(feature.run(self._client, photos, self._names))

    def http(self, feature: Feature, photos: Path) -> None:
        call, fields = feature.call, _as_text(feature.keywords(self._names))
        if call.analysis is None:
            files = {"image": photos.read_bytes()}
            self._http.post(call.route, data=fields, files=files).raise_for_status()
            return
        part, paths = ("archive", [photos]) if feature.pack else ("images", photos.iterdir())
        files = [(part, (path.name, path.read_bytes())) for path in sorted(paths)]
        answer = self._http.post(call.route, data=fields | {"analysis": call.analysis}, files=files)
        status = answer.raise_for_status().json()
        while status["status"] in ("queued", "running"):
            time.sleep(0.05)
            status = self._http.get(f"{call.route}/{status['id']}").json()
        assert status["status"] == "succeeded", status

    def command(self, feature: Feature, photos: Path) -> None:
        given = _as_text(feature.keywords(self._sources)) | {"out": next(self._outs)}
        if "findings" in given:  # A command takes only its path.
            (file := next(self._outs)).write_text(str(given["findings"]))
            given["findings"] = file
        flags = [
            f"--{name}" if feature.options.get(name) is True else f"--{name}={text}"
            for name, text in given.items()
        ]
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            code = cli.main([feature.call.command, str(photos), *flags])
        assert code in (0, NOT_PASSED), printed.getvalue()


WAYS = {"Python": Ways.python, "Client": Ways.client, "HTTP": Ways.http, "Command": Ways.command}


class BarePasses:
    """Counts a feature's passes on copies of the models, and times as many on the plain network."""

    def __init__(self, models: list[Model], photo: Path) -> None:
        self._plain, self._counted = copy.deepcopy(models[0].network).eval(), copy.deepcopy(models)
        counts = self._counts = {"forward": 0, "backward": 0}

        def count_back(gradient: torch.Tensor) -> None:
            counts["backward"] += len(gradient)

        def count(network: Any, inputs: tuple[torch.Tensor]) -> None:
            counts["forward"] += len(inputs[0])
            if inputs[0].requires_grad:
                inputs[0].register_hook(count_back)

        for model in self._counted:
            model.network.register_forward_pre_hook(count)
            app.explain(photo, model)  # The first call studies the network.

    def count(self, feature: Feature, photos: Path) -> tuple[int, int]:
        self._counts.update(forward=0, backward=0)
        feature.run(app, photos, self._counted)
        return self._counts["forward"], self._counts["backward"]

    def seconds(self, forward: int, backward: int) -> float:
        spec = self._counted[0].input
        images = torch.randn(min(forward, 8), spec.channels, *spec.size)
        works = [
            torch.no_grad()(partial(self._plain, images)),
            partial(compute_gradients, self._plain, images, 0),
        ]
        there, both = measuring.medians(works, 3, CPU)
        return (forward * there + backward * (both - there)) / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--size", nargs=2, type=int, help="of the photos, for every network")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's, on a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        measuring.clock = time.process_time
    columns = ["Network", "Photos", "Feature", "Passes", "Bare, ms", "Decoding", *options.ways]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    start = measuring.clock()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GRADSIGHT_DATA_DIR"] = scratch
        makers = dict.fromkeys(FEATURES[name].make_model for name in options.only)
        for network, make_model in itertools.product(options.networks, makers):
            print_rows(network, make_model, Path(scratch, network, make_model.__name__), options)
    print(f"\nThe run took {measuring.clock() - start:.0f} s.")


def print_rows(
    network: str, make_model: Callable[..., str], scratch: Path, options: argparse.Namespace
) -> None:
    """Passes are forward + backward. Decoding is done once a photo, in the same multiples."""
    arguments, size = NETWORKS[network]
    size = tuple(options.size or size)
    sources = [
        make_model(scratch / name, network, SIDE, arguments, seed)
        for seed, name in enumerate(["new", "old"])
    ]
    with serving(sources, scratch / "data") as url:
        ways = Ways(sources, url, scratch)
        files = {seeded_bands_model: band_files, seeded_scan_model: scan_files}.get(
            make_model, photo_files
        )
        fresh = partial(new_photos, scratch, itertools.count(), files)
        bare = BarePasses(ways.models, fresh(Feature(EXPLAIN), 1, SMALL))
        warm_up(ways, options.ways, fresh)
        for name in options.only:
            feature = FEATURES[name]
            if feature.make_model is not make_model:
                continue
            if feature.call is REPAIR and size != SMALL:
                continue  # It cannot do with fewer photos.
            if feature.options.get("tiles") and size == LARGE:
                continue  # It would take minutes. `tiles.py` has the large images.
            count = feature.photos if size == SMALL else max(1, feature.photos // 4)
            passes = bare.count(feature, fresh(feature, count, SMALL))
            floor = bare.seconds(*passes)
            decoding = count * measuring.seconds(partial(decoded, files(size)[0]), CPU)
            cells = [f"`{network}`", f"{count} of {size[0]} x {size[1]}", name]
            cells += [
                " + ".join(map(str, passes)),
                f"{1000 * floor:,.0f}",
                f"{decoding / floor:.1f}",
            ]
            for way in options.ways:
                if not feature.has_way(way):
                    cells.append("")
                    continue
                work = partial(WAYS[way], ways, feature, fresh(feature, count, size))
                cells.append(f"{measuring.seconds(work, CPU) / floor:.1f}")
            print("|", " | ".join(cells), "|", flush=True)


def warm_up(ways: Ways, names: list[str], fresh: Callable[..., Path]) -> None:
    """Do enough work that each way in has studied the network, measured its plan and run a job."""
    long = Feature(EXPLAIN, {"method": "integrated_gradients"})
    for name, feature in itertools.product(names, (long, Feature(EXPLAIN_MANY))):
        WAYS[name](ways, feature, fresh(feature, 1, SMALL))


@contextlib.contextmanager
def serving(sources: list[str], data: Path) -> Iterator[str]:
    """Run a server on a thread, so that this process's CPU time has its share too."""
    server = uvicorn.Server(
        uvicorn.Config(app.create_app(*sources, data_dir=data), log_level="error")
    )
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.1)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def new_photos(
    scratch: Path,
    numbers: Iterator[int],
    files: Callable[..., list[bytes]],
    feature: Feature,
    count: int,
    size: tuple[int, int],
) -> Path:
    """Write a folder, or the one file. Bytes after an image's end keep it from being a repeat."""
    folder = scratch / f"photos-{next(numbers)}"
    folder.mkdir()
    suffix = ".nii.gz" if files is scan_files else ".jpg"
    for number, data in zip(range(count), itertools.cycle(files(size))):
        if feature.call is REPAIR:  # It would take a repeated picture for a copy.
            photo, file = Image.open(io.BytesIO(data)), io.BytesIO()
            photo.rotate(7 * number).save(file, "JPEG", quality=90)
            (folder / f"{number}.jpg").write_bytes(file.getvalue() + folder.name.encode())
            continue
        tail = gzip.compress(f"{folder.name} {number}".encode())  # A scan stays a valid gzip file.
        (folder / f"{number}{suffix}").write_bytes(data + tail)
    if feature.pack:
        return feature.pack(folder)
    return folder if feature.call.analysis else folder / f"0{suffix}"


@cache
def photo_files(size: tuple[int, int]) -> list[bytes]:
    """Encode each sample picture in four turns, with the grain that a camera's photo has."""
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8))
    turns = (0, 90, 180, 270) if size == SMALL else (0,)
    files = []
    for turn, path in itertools.product(turns, SAMPLES.values()):
        picture = Image.open(path).convert("RGB").rotate(turn, expand=True).resize(size)
        file = io.BytesIO()
        Image.blend(picture, grain.convert("RGB"), 0.03).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


@cache
def band_files(size: tuple[int, int]) -> list[bytes]:
    """Encode one TIFF. It keeps a photo's suffix, since the content decides the format."""
    samples = np.random.default_rng(0).integers(0, 10_000, (BANDS, *size[::-1]), np.uint16)
    tifffile.imwrite(
        file := io.BytesIO(), samples, photometric="minisblack", planarconfig="separate"
    )
    return [file.getvalue()]


@cache
def scan_files(size: tuple[int, int]) -> list[bytes]:
    """Encode one CT scan of noise."""
    shape = *(min(512, side // 4) for side in size), SLICES
    voxels = np.random.default_rng(0).integers(-30, 30, shape, np.int16)
    return [gzip.compress(nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes(), compresslevel=1)]


def decoded(file: bytes) -> object:
    if file.startswith(b"\x1f\x8b"):
        return gzip.decompress(file)
    if file.startswith(b"II"):
        return tifffile.imread(io.BytesIO(file))
    return Image.open(io.BytesIO(file)).resize((SIDE, SIDE))


def _use(result: object) -> None:
    """Draw a single map's overlay, which is left until it is asked for."""
    getattr(result, "overlay", None)


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    def text(value: Any) -> str:
        if isinstance(value, list) and isinstance(value[0], str):
            return ",".join(value)
        return value if isinstance(value, str) else json.dumps(value)

    return {name: text(value) for name, value in options.items()}


if __name__ == "__main__":
    main()
