"""Run the CUDA paths on a real GPU, with no network, and write one report.

Each case has a process of its own, because a CUDA fault breaks everything after it in a process.
The check stops within ten minutes, and fails if any case is wrong, too slow, or did not finish.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import gpu_cases
import torch
from seeded import seeded_model

from gradsight.explain import SettingError
from gradsight.explain.accelerate.plan_cache import device_name
from gradsight.explain.backend.devices import pick_device

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.pretend_gpu import pretend_gpu

SECONDS, SECONDS_A_CASE = 570, 240
VERDICTS = {True: "ok", False: "**FAILED**", None: ""}
FULL_SIZE = {"resnet": ("resnet50", 224, {}), "vit": ("vit_base_patch16_224", 224, {})}
TINY = {
    "resnet": ("test_resnet", 32, {"channels": [8, 8, 8, 8], "stem_width": 8}),
    "vit": ("test_vit", 32, {"img_size": 32, "depth": 1}),
}


def print_rows(title, bench):
    """A case's own process: its rows go to standard output, and the log to standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gradsight").setLevel(logging.INFO)
    logging.getLogger("gradsight.requests").setLevel(logging.WARNING)
    for row in gpu_cases.CASES[title](bench):
        print(f"| {row.what} | {row.found} | {VERDICTS[row.passed]} |", flush=True)


def section(title, command, seconds):
    """Run a case's command. Gives its part of the report, with the rows so far if it stops."""
    start = time.monotonic()
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = subprocess.Popen(command, stdout=out, stderr=err, start_new_session=True)
        try:
            fault = process.wait(seconds) and f"exited with {process.returncode}"
        except subprocess.TimeoutExpired:
            fault = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # With any servers that it started.
                process.wait()
        out.seek(0)
        err.seek(0)
        rows, log = out.read(), err.read()
    if fault:
        rows += f"| The case | {fault} | {VERDICTS[False]} |\n"
    text = f"\n## {title} ({time.monotonic() - start:.0f} s)\n\n| What | Found | |\n|---|---|---|\n"
    return text + rows + (f"\n```\n{log[-6000:].strip()}\n```\n" if log.strip() else "")


def check(options, device):
    """Whether everything passed. The report is written after each case."""
    deadline = time.monotonic() + (3600 if options.rehearse else SECONDS)
    given = {"resnet": options.resnet, "vit": options.vit}
    sizes = TINY if options.rehearse else FULL_SIZE
    names = " and ".join(given[kind] or f"{sizes[kind][0]} (random weights)" for kind in given)
    heading = "A rehearsal, on no GPU" if options.rehearse else "GPU check"
    report = f"# {heading}\n\n{device_name(device)}, torch {torch.__version__}, with {names}.\n"
    print(report, end="", flush=True)
    with TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, f"--device={device}", f"--scratch={scratch}"]
        command += ["--rehearse"] * options.rehearse
        for kind, model in given.items():
            command.append(f"--{kind}={model or seeded_model(Path(scratch, kind), *sizes[kind])}")
        for title in gpu_cases.CASES:
            if options.only.lower() in title.lower():
                seconds = min(SECONDS_A_CASE, deadline - time.monotonic())
                print(text := section(title, [*command, f"--case={title}"], seconds), end="")
                options.out.write_text(report := report + text)
    print(f"\nWrote {options.out}: {report.count(VERDICTS[False])} failed.")
    return VERDICTS[False] not in report


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--resnet", help="a timm model on this machine, in place of random weights")
    parser.add_argument("--vit", help="likewise, as for `gradsight serve`")
    parser.add_argument("--only", default="", help="the cases with this word in their title")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--rehearse", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if not any(options.only.lower() in title.lower() for title in gpu_cases.CASES):
        parser.error(f"no case is about {options.only!r}: {'; '.join(gpu_cases.CASES)}")
    with pretend_gpu() if options.rehearse else nullcontext():
        try:
            if (device := pick_device(options.device)).type != "cuda":
                raise SettingError("the device is the CPU")
        except SettingError as error:
            raise SystemExit(f"gpu-check needs a GPU, and checked nothing: {error}") from None
        if options.case:
            models = {"resnet": options.resnet, "vit": options.vit}
            timed = not options.rehearse
            bench = gpu_cases.Bench(device, models, options.scratch, judges_speed=timed)
            print_rows(options.case, bench)
        elif not check(options, device):
            raise SystemExit(1)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # For the cases' processes.
    main()
