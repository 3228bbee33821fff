"""Images in S3 against a local folder, on Linux: the rate under delay, and memory against size.

A real S3 server (moto) answers on 127.0.0.1 from this process, and waits before every answer. Each
run is `evaluate` in a process of its own. Its time includes listing, and follows a first small run
that loads the model and connects. The server's own work takes its share of this machine's cores.
"Waiting" is the share of the run that went on listing and on images that had not yet arrived.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from PIL import Image

from gradsight.app.samples import SAMPLES

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.s3 import S3Server
from support.stored_images import hub_parquet, labelled_shard

SMALL = "timm/resnet18.a1_in1k"
IMAGES_A_FILE = 500
PLAN = {"methods": ["gradient"], "benchmarks": ["sparseness"]}


def photos(count, side, padding=0):
    """Make different JPEG files. `padding` costs no decoding, but would show in memory."""
    files = []
    for path in SAMPLES.values():
        with Image.open(path) as image:
            image.resize((side, side * 3 // 4)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return {f"{n:05d}.jpg": files[n % len(files)] + os.urandom(8 + padding) for n in range(count)}


def store(s3, images, prefix, scratch):
    """Store the images in each form, and give each form's location."""
    folder, names = Path(scratch, prefix), list(images)
    folder.mkdir()
    for name, data in images.items():
        (folder / name).write_bytes(data)
    for start in range(0, len(names), IMAGES_A_FILE):
        some = {name: images[name] for name in names[start : start + IMAGES_A_FILE]}
        table = hub_parquet(some, [0] * len(some), ["0"], row_group_size=100)
        s3.put(f"{prefix}/parquet/{start:05d}.parquet", table)
        s3.put(f"{prefix}/shards/{start:05d}.tar", labelled_shard(some, [0] * len(some)))
    s3.put_folder(folder, f"{prefix}/objects")
    forms = {form: f"{s3.url}/{prefix}/{form}" for form in ("objects", "parquet", "shards")}
    return {"folder": str(folder), **forms}


def measured(s3, location, first, model):
    with tempfile.TemporaryDirectory() as cache:
        variables = {"GRADSIGHT_CACHE_DIR": cache, "GRADSIGHT_PRECISION": "exact"}
        command = [sys.executable, __file__, "--run", location, first, model]
        answer = subprocess.check_output(command, env=os.environ | s3.environment | variables)
    return json.loads(answer)


def timed(owner, name, seconds):
    """Note how long each call of a function takes, within a block."""
    function = getattr(owner, name)

    def noting(*arguments):
        began = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds.append(time.perf_counter() - began)

    return mock.patch.object(owner, name, noting)


def run(location, first, name):
    from gradsight import app
    from gradsight.app.calls import listing
    from gradsight.app.stores.sources import FetchedSource
    from gradsight.models import load_model
    from support.service import tiny_model

    model = tiny_model() if name == "tiny" else load_model(name)
    app.evaluate(first, model, **PLAN)
    waits = []
    began, cpu = time.perf_counter(), time.process_time()
    with (
        tempfile.TemporaryDirectory() as out,
        timed(FetchedSource, "open", waits),
        timed(listing, "list_location", waits),
    ):
        rows = app.evaluate(location, model, out=out, **PLAN).rows
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    assert all(row.status == "ok" for row in rows)
    # A child inherits its parent's `ru_maxrss`, so the peak is read from the kernel's own record.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    megabytes = int(status["VmHWM"].split()[0]) * 1024 / 1e6
    found = {"rate": len(rows) / seconds, "cpu": cpu / len(rows), "peak": megabytes}
    print(json.dumps(found | {"waiting": sum(waits) / seconds}))


def rates(s3, scratch, first, options):
    forms = store(s3, photos(options.images, 500), "rate", scratch)
    s3.delay = options.delay
    print(f"{options.images} photos on {options.model}, {1000 * options.delay:g} ms a request\n")
    print("| Form | Images a second | Of the folder's | CPU ms an image | Waiting | Requests |")
    print("|---|---|---|---|---|---|")
    local = None
    for form, location in forms.items():
        s3.requests = []
        found = measured(s3, location, first[form], options.model)
        local = local or found["rate"]
        cells = f"{found['rate']:.1f} | {found['rate'] / local:.0%} | {1000 * found['cpu']:.1f}"
        print(f"| {form} | {cells} | {found['waiting']:.1%} | {len(s3.requests)} |", flush=True)
    s3.delay = 0


def memory(s3, scratch, first, options):
    sizes = {n: store(s3, photos(n, 48, 20_000), f"memory-{n}", scratch) for n in options.counts}
    print("\nPeak MB with a tiny network, on files of 21 kB\n")
    print("| Form |", " | ".join(f"{n:,} images" for n in sizes), "|")
    print("|---" * (len(sizes) + 1) + "|")
    for form in options.forms:
        peaks = [measured(s3, forms[form], first[form], "tiny")["peak"] for forms in sizes.values()]
        print(f"| {form} |", " | ".join(f"{peak:.0f}" for peak in peaks), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rates", "memory"])
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--images", type=int, default=150, help="for the rates")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before each answer")
    parser.add_argument("--counts", nargs="+", type=int, default=[1000, 10_000], help="for memory")
    forms = ["folder", "objects", "parquet", "shards"]
    parser.add_argument("--forms", nargs="+", choices=forms, default=["objects"], help="for memory")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run(*options.run)
        return
    s3 = S3Server()
    with tempfile.TemporaryDirectory() as scratch:
        first = store(s3, photos(8, 500), "first", scratch)
        for part in (rates, memory):
            if options.only in (None, part.__name__):
                part(s3, scratch, first, options)
    s3.stop()


if __name__ == "__main__":
    main()
