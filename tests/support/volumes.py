"""Drawn scans and clips with one bright spot, the files that hold them, and models that see it."""

import io
import itertools
import zipfile

import nibabel
import numpy as np
import torch
from nibabel import orientations
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from torch import nn

from gradsight.models import Model

ORIENTATIONS = [
    "".join(letters)
    for axes in itertools.permutations(("LR", "PA", "IS"))
    for letters in itertools.product(*axes)
]
SHAPE, SPACING = (24, 14, 9), (0.75, 1.5, 3.0)
SPOT = (slice(14, 19), slice(3, 6), slice(5, 7))
AFFINE = nibabel.affines.from_matvec(np.diag(SPACING), (-7, 11, 40))
SCAN_INPUT = {
    "size": (16, 16, 16),
    "orientation": "SPR",
    "spacing": 1.5,
    "resize": "none",
    "value_range": (0, 1000),
}
CLIP_INPUT = {"size": (4, 12, 16), "mean": 0, "std": 1, "resize": "squash"}


class Bright(nn.Module):
    """Sees only what is brighter than half, voxel by voxel."""

    def __init__(self, channels=1, *, pooled=True):
        super().__init__()
        self.pooled = pooled
        self.stem, self.head = nn.Conv3d(channels, 2, 1), nn.Conv3d(2, 2, 1)
        with torch.no_grad():
            self.stem.weight.fill_(1 / channels)
            self.stem.bias.fill_(-0.5)
            self.head.weight.copy_(torch.tensor([0.0, 5]).view(2, 1, 1, 1, 1))
            self.head.bias.copy_(torch.tensor([0.001, 0]))

    def forward(self, volumes):
        logits = self.head(self.stem(volumes).relu())
        return 50 * logits.mean((2, 3, 4)) if self.pooled else logits


def scan_model(task="classification", channels=1, **keys):
    network = Bright(channels, pooled=task != "segmentation").eval()
    return Model(network, ["background", "spot"], name=task, task=task, input=SCAN_INPUT | keys)


def clip_model():
    return Model(Bright(3).eval(), ["background", "spot"], name="clips", input=CLIP_INPUT)


def spotted(seed=0):
    """Give the values of a scan in RAS."""
    values = np.random.default_rng(seed).integers(0, 200, SHAPE).astype(np.int16)
    values[SPOT] = 1000
    return values


def as_nifti(values, orientation="RAS"):
    turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", orientation)))
    return nibabel.Nifti1Image(values, AFFINE).as_reoriented(turn)


def spotted_clip():
    """Give 12 frames, of which the 7th to the 9th have the spot."""
    frames = np.random.default_rng(0).integers(0, 60, (12, 24, 32, 3), np.uint8)
    frames[6:9, 4:10, 20:28] = 255
    return frames


def dicom_slices(values, series="1.2.3"):
    """Cut a scan in RAS into coronal slices, each with a rescale of its own, in no order."""
    slices = []
    for number, j in enumerate(np.random.default_rng(0).permutation(values.shape[1])):
        # A row runs to the patient's left, and a column to their feet.
        pixels = values[::-1, j, ::-1].T
        corner = nibabel.affines.apply_affine(AFFINE, (SHAPE[0] - 1, j, SHAPE[2] - 1))
        each = Dataset()
        each.file_meta = FileMetaDataset()
        each.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        each.SOPClassUID, each.SeriesInstanceUID = uid.CTImageStorage, series
        each.InstanceNumber = number
        each.ImagePositionPatient = (corner * (-1, -1, 1)).tolist()
        each.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
        each.PixelSpacing = [SPACING[2], SPACING[0]]
        each.RescaleSlope, each.RescaleIntercept = 0.5, -1000 - number
        stored = (2 * (pixels + 1000 + number)).astype(np.uint16)
        each.set_pixel_data(np.ascontiguousarray(stored), "MONOCHROME2", 16)
        slices.append(each)
    return slices


def dicom_bytes(dataset):
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def write_series(folder, slices):
    folder.mkdir(parents=True)
    for number, each in enumerate(slices):
        (folder / f"IM{number:03d}").write_bytes(dicom_bytes(each))
    return folder


def zip_of(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()
