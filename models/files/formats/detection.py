"""Tell a checkpoint's format by its content: Lightning and MindSpore both write `.ckpt`."""

import zipfile
from enum import StrEnum
from pathlib import Path

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.files.formats.checkpoint import DAMAGED

_TORCH_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_DOS_DIRECTORY = 0x10
_EXPORT = "Save the network with torch.save(network.state_dict(), path), or with torch.export."
_ENCRYPTED = (
    "an encrypted MindSpore checkpoint. In MindSpore, load it with its dec_key and save it "
    "again without enc_key."
)
_UNREADABLE = {
    b"\xd8\x5e\x3a\x7f": _ENCRYPTED,
    b"\xd9\x5e\x3a\x7f": _ENCRYPTED,
    b"\xda\x5e\x3a\x7f": _ENCRYPTED,
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run git lfs pull.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"\x80": f"a plain pickle, which is never opened because it can run code. {_EXPORT}",
    b"<": "a web page, so its download probably failed. Download it again.",
}


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    TORCH = "torch"
    EXPORTED = "torch.export"
    CKPT = "MindSpore"
    ONNX = "ONNX"
    KERAS = "Keras"


def detect(path: Path) -> Format:
    with as_model_error(f"Cannot read {path}", "Check the path."), path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise ModelError(f"{path} is empty. {DAMAGED}")
    # Test for safetensors first: it starts with a length, whose low bytes can look like any other
    # format's signature.
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if head.startswith(b"PK\x03\x04"):
        return _archive_format(path)
    if head.startswith(b"\x80") and _TORCH_LEGACY_MAGIC in head:
        return Format.TORCH
    if head.startswith(b"\x0a"):  # protobuf's key for field 1
        return Format.CKPT
    if head.startswith(b"\x08"):  # The same key, where the field is a number: ONNX's version.
        return Format.ONNX
    if head.startswith(b"\x89HDF"):
        return Format.KERAS
    for mark, description in _UNREADABLE.items():
        if head.startswith(mark):
            raise ModelError(f"{path} is {description}")
    raise ModelError(
        f"{path} is not a safetensors, torch, torch.export, MindSpore, ONNX or Keras file. "
        "Give one of those, a model's folder, or a manifest whose name ends in .toml."
    )


def is_pickled_yolo(path: Path) -> bool:
    """Tell, without unpickling it, whether a torch file names Ultralytics's classes."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as member:
            return b"ultralytics.nn." in member.read(1 << 20)


def _verify(archive: zipfile.ZipFile) -> None:
    """Check the CRCs, which torch does not: it would load flipped bits as weights."""
    for entry in archive.infolist():
        if entry.file_size and entry.external_attr & _DOS_DIRECTORY:
            # torch would skip its bytes, and hand back uninitialised memory.
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        if entry.CRC:  # zero when the writer had checksums turned off
            with archive.open(entry) as member:
                while member.read(1 << 22):
                    pass


def _archive_format(path: Path) -> Format:
    with (
        as_model_error(f"{path} is truncated or corrupt", DAMAGED),
        zipfile.ZipFile(path) as archive,
    ):
        if {"config.json", "metadata.json"} <= set(archive.namelist()):
            return Format.KERAS  # Its reader checks its size, and then its checksums.
        _verify(archive)
        names = {name.split("/", 1)[-1] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return Format.EXPORTED
    if "constants.pkl" in names:
        raise ModelError(
            f"{path} is a TorchScript program, which is not supported. Save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), new_path) and give those with --arch."
        )
    if "data.pkl" not in names:
        raise ModelError(f"{path} is a zip archive that torch did not write. Unpack it first.")
    return Format.TORCH
