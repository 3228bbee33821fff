"""Submitting evaluations and checking their rows, through any HTTP client."""

import csv
import json
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from gradsight import app
from support.rigged import GATE, RIGGED
from support.service import photo, tiny_model, wait_for

ROUTE = "/v1/evaluations"
ENDLESS = {"methods": "rise", "params": json.dumps({"robustness": {"num_perturbations": 1000}})}


def photos(count, gate_at=None):
    return {f"{n:04d}.png": photo(n) + (GATE if n == gate_at else b"") for n in range(count)}


def write_all(folder, images):
    for name, data in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def post(client, images, *, key=None, **fields):
    files = [("images", (name, data)) for name, data in images.items()]
    for name in [name for name, value in fields.items() if isinstance(value, bytes)]:
        files.append((name, (name, fields.pop(name))))
    for name in fields.keys() & {"source", "url"}:  # With no images, this keeps it multipart.
        files.append((name, (None, fields.pop(name))))
    headers = {"Idempotency-Key": key} if key else {}
    return client.post(ROUTE, files=files, data=fields, headers=headers)


def submit(client, images, **fields):
    """The new evaluation's URL."""
    answer = post(client, images, **fields)
    assert answer.status_code == 202, answer.text
    return answer.headers["Location"]


def until(client, url, condition, longest_pause=0.03):
    began = time.monotonic()

    def reached():
        time.sleep(min(0.03 + (time.monotonic() - began) / 10, longest_pause))
        answer = client.get(url)
        assert answer.status_code == 200, answer.text
        return condition(answer.json()) and answer.json()

    return wait_for(reached)


def finished(client, url, expected="succeeded"):
    """An end cannot be missed, so it asks ever less often, and leaves the processor to the job."""
    status = until(client, url, lambda status: status["finished_at"], longest_pause=0.4)
    assert status["status"] == expected, status
    return status


def rows(client, url):
    return [json.loads(line) for line in client.get(f"{url}/results.jsonl").text.splitlines()]


def assert_undisturbed(actual, images, model=None, **plan):
    """Every row is there once and in order, with the score that a plain library run gives."""
    with tempfile.TemporaryDirectory() as folder:
        expected = app.evaluate(write_all(Path(folder), images), model or tiny_model(), **plan).rows
    assert [(row["name"], row["method"], row["benchmark"]) for row in actual] == [
        (row.name, row.method, row.benchmark) for row in expected
    ]
    scores = [None if row["score"] in (None, "") else float(row["score"]) for row in actual]
    assert scores == pytest.approx([row.score for row in expected], abs=0.005)


def csv_rows(out):
    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def killed_at(gate, line):
    """Run a command until it comes to the gate, and kill it there."""
    with subprocess.Popen([*RIGGED, *map(str, line)], stderr=subprocess.DEVNULL) as process:
        try:
            gate.holder()
        finally:
            process.kill()
    gate.open()
