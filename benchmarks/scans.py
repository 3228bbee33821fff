"""What it costs to read a scan, and to draw and write its map, in CPU seconds.

python benchmarks/scans.py [--slices 300] [--only-steps]

The scans are drawn: an MRI of 160 x 192 x 160 voxels, and a CT of 512 x 512 x SLICES, as .nii.gz
and as a DICOM series. The network is tiny, so the figures are Gradsight's own share.
"""

import argparse
import contextlib
import io
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx2
import nibabel
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from torch import nn
from width import serving

from gradsight import app
from gradsight.app import cli
from gradsight.models import InputSpec, Model

SPEC = InputSpec((96, 96, 96), 1, orientation="RAS", resize="squash", value_range=(-1000, 1000))


def drawn(shape: tuple[int, int, int]) -> np.ndarray:
    """Draw a noisy cylinder, with the first axis changing fastest as it does in the files."""
    y, x = np.ogrid[-1 : 1 : shape[1] * 1j, -1 : 1 : shape[0] * 1j]
    values = np.random.default_rng(0).integers(-30, 30, shape[::-1], np.int16)
    values += np.where(x**2 + y**2 < 0.7, 40, -970).astype(np.int16)
    return values.T


def write_series(values: np.ndarray, folder: Path) -> Path:
    folder.mkdir()
    for number, pixels in enumerate(values.T):
        each = Dataset()
        each.file_meta = FileMetaDataset()
        each.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        each.SOPClassUID, each.SeriesInstanceUID = uid.CTImageStorage, "1.2.3"
        each.ImagePositionPatient, each.PixelSpacing = [0, 0, number], [0.7, 0.7]
        each.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        each.RescaleSlope, each.RescaleIntercept = 1, -1024
        each.set_pixel_data((pixels + 1024).astype(np.uint16), "MONOCHROME2", 16)
        each.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return folder


def report(name: str, work: Callable[[], object]) -> None:
    start = time.process_time()
    work()
    print(f"  {name:<34}{time.process_time() - start:6.2f}", flush=True)


def measure_steps(scan: Path, model: Model) -> None:
    found: list[app.Saliency] = []
    report("Python: explain", lambda: found.append(app.explain(scan, model)))
    report("then its overlay", lambda: found[0].overlay)
    report("then all its slices", found[0].slices)
    report("then its NIfTI file", found[0].to_nifti)
    if scan.is_file():
        report(
            "for comparison, nibabel's get_fdata", lambda: nibabel.load(scan).get_fdata(dtype="f4")
        )


def measure_ways(scan: Path, saved: Path, url: str, out: Path) -> None:
    def command() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            code = cli.main(["explain", str(scan), "--model", str(saved), "--out", str(out)])
        assert code == 0

    def post() -> None:
        files = {"image": scan.read_bytes()}
        httpx2.post(f"{url}/v1/saliency", files=files, timeout=600).raise_for_status()

    with app.Client(url) as client:
        report("Client: explain", lambda: client.explain(scan))
    if scan.is_file():
        report("HTTP: JSON with its overlay", post)
    report("Command: overlay and NIfTI file", command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--only-steps", action="store_true", help="No server and no command.")
    given = parser.parse_args()
    layers = [nn.Conv3d(1, 4, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    model = Model(nn.Sequential(*layers, nn.Linear(4, 2)).eval(), input=SPEC)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ct = drawn((512, 512, given.slices))
        for name, values in (("mri", drawn((160, 192, 160))), ("ct", ct)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{name}.nii.gz")
        scans = [folder / "mri.nii.gz", folder / "ct.nii.gz", write_series(ct, folder / "series")]
        del ct, values
        app.explain(scans[0], model).overlay.load()  # The first call studies the network.
        if not given.only_steps:
            saved = model.save(folder / "model")
            url = stack.enter_context(serving([str(saved)], folder / "data"))
        for scan in scans:
            print(scan.name)
            measure_steps(scan, model)
            if not given.only_steps:
                measure_ways(scan, saved, url, folder / "maps")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
