"""The memory that large uploads add to a real server, and how long a small one waits behind them.

For Linux. With `--formats`, it instead measures the bytes that a pixel takes in each format, beside
what the decoding budget sets aside for it.
"""

import argparse
import re
import struct
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import with_peak_megabytes
from PIL import Image

from gradsight.app.imaging import budget
from gradsight.app.imaging.erase import Erasure
from gradsight.app.samples import SAMPLES
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.service import encoded, running_server, tiny_model

MODEL = "timm/resnet18.a1_in1k"
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


def photo(size, grain=0):
    """A sample picture enlarged. Grain makes its JPEG as large as a camera's."""
    pixels = np.array(Image.open(SAMPLES["cat"]).resize(size, Image.Resampling.BILINEAR))
    if grain:
        np.minimum(pixels, 255 - grain, out=pixels)
        pixels += np.random.default_rng(0).integers(0, grain, (*size[::-1], 1), np.uint8)
    return Image.fromarray(pixels)


def translucent(size):
    picture = photo(size)
    picture.putalpha(200)
    return picture


def deep_gray(size):
    return Image.fromarray(np.asarray(photo(size).convert("L"), np.uint16) * 257)


def deep_colour_png(size):
    """Pillow cannot write one."""
    samples = np.asarray(photo(size)).repeat(2, axis=2).reshape(size[1], -1)
    rows = np.pad(samples, ((0, 0), (1, 0)))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *size, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes(), 1),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def timed_map(server, data):
    start = time.perf_counter()
    server.post("/v1/saliency?format=png", content=data).raise_for_status()
    return time.perf_counter() - start


def uploads():
    camera, huge, small = (
        photo((8000, 6000), grain=12),
        (10_000, 10_000),
        SAMPLES["cat"].read_bytes(),
    )
    cases = {
        "48 MP JPEG": (8, lambda: encoded(camera, "JPEG", quality=92)),
        "48 MP JPEG, sideways": (8, lambda: encoded(camera, "JPEG", quality=92, exif=SIDEWAYS)),
        "12 MP JPEG": (32, lambda: encoded(camera.reduce(2), "JPEG", quality=92)),
        "100 MP RGBA PNG": (2, lambda: encoded(translucent(huge), compress_level=1)),
        "100 MP 16-bit gray PNG": (2, lambda: encoded(deep_gray(huge), compress_level=1)),
    }
    print("| At once | File | Peak | Afterwards | All answered | A small one, among them / alone |")
    print("|---|---|---|---|---|---|")
    with running_server(MODEL, "--device", "cpu") as server, ThreadPoolExecutor(32) as pool:
        alone = min(timed_map(server, small) for _ in range(5))
        before = megabytes(server.process, "VmRSS")
        for name, (count, make) in cases.items():
            data = make()
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            large = [pool.submit(timed_map, server, data) for _ in range(count)]
            time.sleep(1)
            among, slowest = timed_map(server, small), max(each.result() for each in large)
            time.sleep(3)
            peak, after = (megabytes(server.process, f) - before for f in ("VmHWM", "VmRSS"))
            print(
                f"| {count} of {name} | {len(data) / 1e6:.0f} MB | {peak:,.0f} MB "
                f"| {after:,.0f} MB | {slowest:.1f} s | {among:.2f} / {alone:.2f} s |"
            )


def formats():
    size, served = (4000, 3000), ServedModel(tiny_model(size=(224, 224)), Settings())
    files = {
        "JPEG": encoded(photo(size), "JPEG"),
        "JPEG, sideways": encoded(photo(size), "JPEG", exif=SIDEWAYS),
        "JPEG, progressive": encoded(photo(size), "JPEG", progressive=True, subsampling=0),
        "PNG, RGBA": encoded(translucent(size), compress_level=1),
        "PNG, 16-bit gray": encoded(deep_gray(size), compress_level=1),
        "PNG, 16-bit colour": deep_colour_png(size),
        "TIFF, floating point": encoded(photo(size).convert("F"), "TIFF"),
        "WebP": encoded(translucent(size), "WEBP", method=0),
        "AVIF": encoded(translucent(size), "AVIF", speed=10),
    }
    cases = {name: (data, None) for name, data in files.items()}
    for fill in ("mean", "blur", "road"):
        cases[f"JPEG, erased with {fill}"] = files["JPEG"], Erasure.of([[0, 0, 900, 900]], fill)
    mask = encoded(translucent(size), compress_level=1)
    cases["JPEG, erased under an RGBA mask"] = files["JPEG"], Erasure.of(mask, None)
    claims = []
    budget.Budget.take = lambda _, claim: claims.append(claim)
    print("| Format | Bytes a pixel | Set aside |\n|---|---|---|")
    for name, (data, erasure) in cases.items():
        prepare = partial(served.reader.prepare, data, to_draw=True, erasure=erasure)
        peak = 1e6 * with_peak_megabytes(prepare, torch.device("cpu"))[1]
        print(f"| {name} | {peak / np.prod(size):.1f} | {claims[-1].size / np.prod(size):.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", action="store_true")
    formats() if parser.parse_args().formats else uploads()
