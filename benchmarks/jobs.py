"""Durable evaluations on Linux: memory, throughput, the waits beside a job, and workers.

Every job scores `gradient` under `robustness`, at their defaults. Its time runs from the start of
the upload to its `finished_at`. `workers` needs Postgres's programs, and starts its own cluster.
"""

import argparse
import contextlib
import io
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from datetime import datetime
from pathlib import Path

import torch
from PIL import Image
from service import PHOTOS, SMALL, megabytes, overlay, server

from gradsight.explain import Gradient, Robustness, accelerate
from gradsight.models import load_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.postgres import running_postgres
from support.s3 import S3Server
from support.service import GRADSIGHT, photo, tiny_manifest


def photos(count):
    return [PHOTOS[number % len(PHOTOS)] for number in range(count)]


def submit(client, images, **options):
    """The evaluation's URL, and when its upload began."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for number, data in enumerate(images):
            entry = tarfile.TarInfo(f"{number}.img")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    began = time.time()
    answer = client.post(
        "/v1/evaluations", content=packed.getvalue(), params=options
    ).raise_for_status()
    return answer.headers["Location"], began


def wait(client, url, condition=lambda status: status["finished_at"]):
    while not condition(status := client.get(url).raise_for_status().json()):
        time.sleep(1)
    return status


def seconds_until_done(client, url, since):
    status = wait(client, url)
    assert status["summary"][0]["count"] == status["progress"]["total"], status
    return datetime.fromisoformat(status["finished_at"]).timestamp() - since


def job_seconds(client, images):
    return seconds_until_done(client, *submit(client, images))


def memory(arguments):
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        command = ["gradsight", "serve", str(tiny_manifest(Path(folder)))]
        for count in (1_000, 10_000):
            with server(command) as client:
                Path(f"/proc/{client.process.pid}/clear_refs").write_text("5")
                url, began = submit(client, [photo(seed) for seed in range(count)])
                took = seconds_until_done(client, url, began)
                client.get(f"{url}/results.csv").raise_for_status()
                peaks.append(megabytes(client, "VmHWM"))
            print(f"{count:,} images, tiny network: peak {peaks[-1]:.0f} MB, {took:.1f} s")
    print(f"memory: {peaks[1] / peaks[0]:.2f} times (target: 1.20 at most)")


def throughput(arguments):
    """Against the accelerated library on the same files, with no service and nothing stored."""
    model, images = load_model(arguments.model), photos(arguments.images)

    def tensors(files):
        decoded = (Image.open(io.BytesIO(data)).convert("RGB") for data in files)
        return torch.stack([model.preprocess(image)[0] for image in decoded])

    explainer = Gradient(accelerate(model.network, tensors(PHOTOS), precision="exact"))
    benchmark = Robustness(len(model.labels), torch.nn.Softmax(-1))

    def library_seconds(files):
        began = time.perf_counter()
        benchmark.measure(explainer, tensors(files))
        return time.perf_counter() - began

    with server(["gradsight", "serve", arguments.model]) as client:
        library_seconds(images[:2]), job_seconds(client, images[:2])
        bare, job = [], []
        for _ in range(2):  # In this order, a drift in the machine's speed cancels.
            bare.append(library_seconds(images))
            job += [job_seconds(client, images), job_seconds(client, images)]
            bare.append(library_seconds(images))
    for name, times in (("library", bare), ("job", job)):
        print(f"{name}: {', '.join(f'{len(images) / t:.2f}' for t in times)} images/s")
    print(f"throughput: {sum(bare) / sum(job):.0%} of the library's (target: 90% at least)")


def latency(arguments):
    def milliseconds(client):
        times = []
        for data in photos(40):
            time.sleep(random.uniform(0.05, 0.25))  # Or each would meet a pass at its start.
            began = time.perf_counter()
            overlay(client, data).raise_for_status()
            times.append(1000 * (time.perf_counter() - began))
        return statistics.median(times), statistics.quantiles(times, n=20)[-1]

    with server(["gradsight", "serve", arguments.model]) as client:
        idle = milliseconds(client)
        url, _ = submit(client, photos(50 * arguments.images))
        wait(client, url, lambda status: status["progress"]["done"])
        busy = milliseconds(client)
        assert client.get(url).json()["status"] == "running"
    for name, before, during in zip(("median", "95th percentile"), idle, busy, strict=True):
        print(
            f"saliency, {name}: {before:.0f} ms idle, {during:.0f} ms during a job, "
            f"{during / before:.1f} times (target: 3 at most)"
        )


def neighbour(arguments):
    """A one-image job beside one whose every image takes hours, each way round and on one model."""
    samples = {"smoothgrad": {"samples": 10_000}, "robustness": {"num_perturbations": 100}}
    hours = {"methods": "smoothgrad", "params": json.dumps(samples)}
    with server(["gradsight", "serve", arguments.model, arguments.other]) as client:
        first, second = client.get("/v1/models").json()["models"]

        def one_image(model):
            runs = (
                seconds_until_done(client, *submit(client, photos(1), model=model))
                for _ in range(3)
            )
            return statistics.median(runs)

        alone = {model: one_image(model) for model in (first, second)}
        for costly, small in ((second, first), (first, second), (first, first)):
            url, _ = submit(client, photos(4), model=costly, **hours)
            time.sleep(5)
            beside = one_image(small)
            assert client.get(url).json()["progress"]["done"] == 0
            client.delete(url)
            print(
                f"{small} beside {costly}: {beside:.1f} s, against {alone[small]:.1f} s alone "
                f"(target: {max(3 * alone[small], 5):.1f} s at most)"
            )


def workers(arguments):
    """The images are in S3 on this machine, and each worker fetches its own share."""
    with contextlib.ExitStack() as stack:
        store, images = S3Server(), photos(arguments.images)
        stack.callback(store.stop)
        for number, data in enumerate(images):
            store.put(f"timed/{number}.jpg", data)
        for number, data in enumerate(photos(3)):
            store.put(f"warm-up/{number}.jpg", data)
        variables = store.environment | {
            "GRADSIGHT_ALLOWED_URLS": store.url,
            "GRADSIGHT_DATABASE_URL": stack.enter_context(running_postgres()).new_database(),
            "GRADSIGHT_DATA_DIR": stack.enter_context(tempfile.TemporaryDirectory()),
            "GRADSIGHT_EMBEDDED_WORKER": "false",
            "OMP_NUM_THREADS": "1",
        }
        client = stack.enter_context(server(["gradsight", "serve", arguments.model], **variables))

        def add_worker(core):
            line = [*GRADSIGHT, "worker", arguments.model]
            process = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *line],
                env=os.environ | variables,
                stderr=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert any(b"Taking work" in line for line in process.stderr)
            seconds_by_url("warm-up")
            return process

        def seconds_by_url(folder):
            began, url = time.time(), f"{store.url}/{folder}"
            answer = client.post("/v1/evaluations", files={"url": (None, url)})
            return seconds_until_done(client, answer.raise_for_status().headers["Location"], began)

        times = []
        for count, core in enumerate(sorted(os.sched_getaffinity(0))[:2], 1):
            newest = add_worker(core)
            times.append(seconds_by_url("timed"))
            print(f"{count} worker(s), each on one core: {len(images) / times[-1]:.2f} images/s")
        print(f"two workers: {times[0] / times[1]:.2f} times one (target: 1.7 at least)")

        url, _ = submit(client, photos(12))
        wait(client, url, lambda status: status["progress"]["done"])
        newest.kill()
        took = seconds_until_done(client, url, time.time())
        print(f"one of two killed in a job of 12 images: finished {took:.0f} s after the kill")


def ticks():
    """All cores' time so far, and the part that a virtual machine's host gave to others."""
    counts = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return sum(counts), counts[-1]


PARTS = {part.__name__: part for part in (memory, throughput, latency, neighbour, workers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. All if left out.")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--other", default="timm/resnet50.a1_in1k", help="For `neighbour`.")
    parser.add_argument("--images", type=int, default=1000 if torch.cuda.is_available() else 40)
    arguments = parser.parse_args()
    # `auto` chooses by timing, and might give the two sides different arithmetic.
    os.environ["GRADSIGHT_PRECISION"] = "exact"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or Postgres would be left running.
    for name in arguments.parts or PARTS:
        before = ticks()
        PARTS[name](arguments)
        passed, stolen = (now - then for now, then in zip(ticks(), before, strict=True))
        print(f"CPU time taken by the host: {stolen / passed:.0%}")
