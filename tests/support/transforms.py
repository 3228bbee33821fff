"""Transforms as people write them, each to an input of about 48 pixels."""

import os

import cv2
import numpy as np
import timm.data
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would ask PyPI for a newer version.

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISE = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
TO_FLOATS = v2.ToDtype(torch.float32, scale=True)


def tensor_of(pixels):
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1).float() / 255


def opencv_bgr(image):
    pixels = cv2.resize(np.array(image)[..., ::-1], (56, 40)).astype(np.float32)
    return torch.from_numpy(pixels - (103.939, 116.779, 123.68)).permute(2, 0, 1).float()


def opencv_area(image):
    return cv2.resize(np.array(image) / np.float32(255), (48, 48), interpolation=cv2.INTER_AREA)


def letterbox(image):
    ratio = min(64 / image.height, 64 / image.width)
    width, height = round(image.width * ratio), round(image.height * ratio)
    top, left = (64 - height) // 2, (64 - width) // 2
    sides = top, 64 - height - top, left, 64 - width - left
    small = cv2.resize(np.array(image), (width, height))
    return tensor_of(cv2.copyMakeBorder(small, *sides, cv2.BORDER_CONSTANT, value=(114,) * 3))


def pad_below_and_right(image):
    scale = 49 / max(image.size)
    small = NORMALISE(image.resize((int(image.width * scale), int(image.height * scale))))
    return F.pad(small, (0, 49 - small.shape[2], 0, 49 - small.shape[1]))


def square_pad(image):
    side = max(image.size)
    square = Image.new("RGB", (side, side), "white")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return NORMALISE(square.resize((48, 48), Image.Resampling.LANCZOS))


def square_crop(image):
    return NORMALISE(v1.Resize(48)(v1.CenterCrop(min(image.size))(image)))


def corner_crop(image):
    return NORMALISE(v1.Resize(60)(image).crop((0, 0, 52, 44)))


def fractional_crop(image):
    width, height = image.size
    part = image.crop((width // 10, height // 5, width * 9 // 10, height * 19 // 20))
    return NORMALISE(part.resize((48, 48)))


def to_stride(image):
    small = NORMALISE(v1.Resize(40)(image))
    return F.pad(small, (0, -small.shape[2] % 16, 0, -small.shape[1] % 16))


def clahe(image):
    gray = cv2.createCLAHE(2.0, (4, 4)).apply(np.array(image.convert("L")))
    return cv2.resize(gray, (48, 48), interpolation=cv2.INTER_AREA)[None] / np.float32(255)


def standardised(image):
    values = v1.ToTensor()(v1.CenterCrop(48)(v1.Resize(56)(image)))
    return (values - values.mean()) / values.std()


def albumentations(*steps):
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    made = [getattr(A, name)(*args, **options) for name, args, options in steps]
    return A.Compose([*made, A.Normalize(), ToTensorV2()])


def processor(family, **options):
    import transformers

    return getattr(transformers, f"{family}ImageProcessor")(**options)


def of(*steps):
    return lambda: v1.Compose([*steps])


#: Functions that make the transforms which the keys of `[input]` can state.
STATABLE = {
    "v1 crop": of(v1.Resize(56), v1.CenterCrop(48), NORMALISE),
    "v1 oblong crop": of(v1.Resize((60, 70)), v1.CenterCrop((40, 56)), NORMALISE),
    "v1 resize then pad": of(v1.Resize((40, 40)), v1.Pad(4, fill=(255, 0, 0)), NORMALISE),
    "v1 floats": of(v1.ToTensor(), v1.Resize((48, 48), antialias=False)),
    "v1 8-bit tensor": of(v1.PILToTensor(), v1.Resize((48, 48)), v1.ConvertImageDtype(torch.float)),
    "v1 gray": of(v1.Resize((48, 48)), v1.Grayscale(3), NORMALISE),
    "v1 upside down": of(v1.Resize(56), v1.CenterCrop(48), v1.RandomVerticalFlip(1), NORMALISE),
    "v2 crop": of(v2.ToImage(), v2.Resize(56), v2.CenterCrop(48), TO_FLOATS),
    "v2 aliased": of(v2.ToImage(), v2.Resize((40, 56), antialias=False), TO_FLOATS),
    "mirror first": of(ImageOps.mirror, v1.Resize(55), v1.CenterCrop(48), NORMALISE),
    "no resizing": of(v1.CenterCrop(160), NORMALISE),
    "window": of(v1.CenterCrop(180), v1.Resize(48), NORMALISE),
    "Pillow's pad": of(lambda image: ImageOps.pad(image, (56, 48)), NORMALISE),
    "timm": lambda: timm.data.create_transform(48, interpolation="bicubic"),
    "OpenCV in BGR": lambda: opencv_bgr,
    "OpenCV on floats": lambda: opencv_area,
    "letterbox": lambda: letterbox,
    "pad below and right": lambda: pad_below_and_right,
    "square pad": lambda: square_pad,
    "square crop": lambda: square_crop,
    "corner crop": lambda: corner_crop,
    "Albumentations crop": lambda: albumentations(
        ("SmallestMaxSize", [56], {}),
        ("CenterCrop", [48, 48], {}),
        ("HorizontalFlip", [], {"p": 1}),
    ),
    "Albumentations reflection": lambda: albumentations(
        ("LongestMaxSize", [56], {}),
        ("PadIfNeeded", [56, 56], {"border_mode": cv2.BORDER_REFLECT_101}),
    ),
    "ConvNeXt's processor": lambda: processor("ConvNext", size={"shortest_edge": 48}),
    "DETR's padding processor": lambda: processor(
        "Detr", size={"max_height": 64, "max_width": 64}, pad_size={"height": 64, "width": 64}
    ),
    "shorter side": of(v1.Resize(48), NORMALISE),
    "stride": lambda: to_stride,
}
#: Those that only their own code can compute.
UNSTATABLE = {
    "fractional crop": lambda: fractional_crop,
    "blur": of(v1.Resize((48, 48)), lambda x: x.filter(ImageFilter.GaussianBlur(1)), NORMALISE),
    "inverted": of(v1.Resize((48, 48)), ImageOps.invert, ImageOps.flip, ImageOps.mirror, NORMALISE),
    "CLAHE": lambda: clahe,
    "standardised": lambda: standardised,
}


def result_of(transform, image):
    """The user's own tensor, as (C, H, W)."""
    if type(transform).__module__.startswith("albumentations"):
        return transform(image=np.array(image))["image"]
    if type(transform).__module__.startswith("transformers"):
        return transform(image, return_tensors="pt")["pixel_values"][0]
    values = torch.as_tensor(transform(image)).as_subclass(torch.Tensor)
    return values.permute(2, 0, 1) if values.shape[2] == 3 else values
