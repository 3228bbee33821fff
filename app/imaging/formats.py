"""Tells image formats apart by their first bytes, since suffixes are often wrong or missing."""

import re

HEAD_BYTES = 132
"""How many leading bytes identify any format. DICOM's signature ends at this offset."""

READABLE = "JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, HEIC or DICOM"

# The first match wins. DICOM leads because its 128-byte preamble may hold a TIFF header.
IMAGE_SIGNATURES = {
    "DICOM": rb".{128}DICM|\x08\0(?:[\x05\x08\x16]\0(?:CS|UI|.\0\0\0)|\0\0\x04\0\0\0.{4}\x08\0)",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF.{4}WEBP",
    "AVIF": rb".{4}ftyp(?:avi[fs]|m[is]f1(?:.{4}){1,6}avi[fs])",
    "HEIC": rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)",
    "camera raw": rb"II\*\0.{4}CR|II(?:RO|RS|U\0)|FUJIFILMCCD-RAW|.{4}ftypcrx ",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "Netpbm": rb"P[1-6]\s+(?:#|\d+\s+\d+\s)",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Photoshop": rb"8BPS\0",
    "NumPy": rb"\x93NUMPY.*'shape': \(\d+, \d",  # One axis would be no image.
}
_DOCUMENTS = {
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS",
    "SVG": rb".*<svg",
    "HTML": rb"(?i)\s*<(?:!doctype )?html",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "video": rb".{4}ftyp|\x1a\x45\xdf\xa3|RIFF.{4}AVI ",
    "NRRD": rb"NRRD000",
    "MetaImage": rb"ObjectType = Image",
    "Git LFS pointer": rb"version https://git-lfs",
}
_SIGNATURES = {
    name: re.compile(mark, re.DOTALL) for name, mark in (IMAGE_SIGNATURES | _DOCUMENTS).items()
}

# Formats that are not read are here too, so that a batch reports them instead of skipping them.
IMAGE_SUFFIX = re.compile(
    r"\.(?:jpe?g|jpe|jfif|mpo|a?png|webp|avif|tiff?|bmp|gif|hei[cf]|hif|dcm|dicom|nii(?:\.gz)?"
    r"|jp2|j2k|jxl|p[bgnp]m|exr|psd|tga|dng|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)


def identify(data: bytes) -> str | None:
    """The name of the format that `data` starts with, whether or not it can be decoded."""
    head = data[:HEAD_BYTES]
    return next((name for name, mark in _SIGNATURES.items() if mark.match(head)), None)


def has_image_signature(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` are those of a raster image."""
    return identify(head) in IMAGE_SIGNATURES


def has_image_suffix(name: str) -> bool:
    """Whether a file's name promises a raster image."""
    return IMAGE_SUFFIX.search(name) is not None
