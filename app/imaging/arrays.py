"""Images that a program holds in memory: what an array means, and how each becomes a file."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag
from safetensors import SafetensorError
from typing_extensions import TypeIs

from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import Picture, reporting_damage, unread_file
from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.png import photo_png
from gradsight.models.inputs.normalisation import as_seen
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.volumes.nifti import is_nifti_image

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Union[NDArray[Any], "Tensor"]
ImageSource: TypeAlias = bytes | str | Path | Image.Image | Array
Preprocessed = NDArray[np.float32]  #: (C, H, W), as the network takes it.

_CHANNELS = (1, 3, 4)
_KEY = "gradsight_input"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_LARGE_PIXELS = 2**20  # Beyond this, Pillow takes longer to encode a photo than a map takes.
_MOST_RAW_PIXELS = 20_000_000  # Their file is within the default limit on an image's bytes.
_FAR_OUTSIDE = 10  # Times the largest value that preprocessing can give.
_KINDS = (
    "give a photo as a uint8 array of shape (H, W) or (H, W, C), or a preprocessed input as a "
    "float tensor of shape (C, H, W)"
)


def is_array(value: object) -> TypeIs[Array]:
    """Tell whether it is NumPy's or torch's. A program that has a tensor has imported torch."""
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray)


def interpreted(array: Array) -> Image.Image | Preprocessed:
    """A photo if it has 8 bits (or 16, in gray), and the network's input if it is a float tensor.

    Anything that could be read in two ways is refused.
    """
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    shape = tuple(array.shape)
    if len(shape) == 4:
        raise _is_a_batch(shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise UserError(f"The shape {shape} is not an image's; {_KINDS}.")
    if isinstance(array, np.ndarray):
        return _photo(array)
    tensor = array.detach().cpu()
    if tensor.is_floating_point():
        if len(shape) != 3:
            raise UserError(
                f"A float tensor of shape {shape} has not got its channels first, so it may not "
                f"be preprocessed; {_KINDS}."
            )
        return np.array(tensor.float().numpy(), order="C")
    if len(shape) == 3 and shape[0] in _CHANNELS and shape[2] not in _CHANNELS:
        return _photo(np.moveaxis(tensor.numpy(), 0, -1))  # As torchvision decodes a photo.
    return _photo(tensor.numpy())


def samples_of(image: object) -> NDArray[Any] | None:
    """Give the numbers of an array that only a model's input can tell the meaning of, as of bands.

    It is None for anything else, such as a photo or a preprocessed tensor.
    """
    if not is_array(image):
        return None
    if not isinstance(image, np.ndarray) and image.is_floating_point():
        return None
    array = image[0] if image.ndim == 4 and len(image) == 1 else image
    array = array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()
    if np.ma.is_masked(array):
        return np.asarray(np.ma.filled(array.astype(np.result_type(array, np.float32)), np.nan))
    if array.ndim not in (2, 3, 4) or not array.size or array.dtype.kind not in "uif":
        return None
    if array.ndim == 2:
        is_photo = array.dtype in (np.uint8, np.uint16)
    elif array.ndim == 4:  # It may be a clip, or a volume with channels.
        is_photo = False
    else:
        first, _, last = array.shape
        is_planar = not isinstance(image, np.ndarray) and first in _CHANNELS
        is_photo = array.dtype == np.uint8 and (last in _CHANNELS or is_planar) and first != last
        is_photo |= array.dtype == np.uint16 and last == 1
    return None if is_photo else np.asarray(array)


def _photo(array: NDArray[Any]) -> Image.Image:
    shape = array.shape
    if array.dtype.kind == "f":
        raise UserError(
            "A float array may run from 0 to 1, from 0 to 255, or be preprocessed already; "
            f"{_KINDS}."
        )
    if len(shape) == 3 and shape[2] not in _CHANNELS:
        raise UserError(
            f"An array of shape {shape} may have its channels first, or be several gray images; "
            "give one image as (H, W) or (H, W, C), with 1, 3 or 4 channels."
        )
    array = array[..., 0] if shape[2:] == (1,) else array
    if array.dtype != np.uint8 and not (array.dtype == np.uint16 and array.ndim == 2):
        raise UserError(f"An array of {array.dtype} does not say which value is white; {_KINDS}.")
    return Image.fromarray(array)


def from_preprocessed(values: Preprocessed, spec: InputSpec) -> Picture:
    """The picture that a network's input shows, with warnings if it hardly is such an input."""
    if values.ndim == 4:
        raise _is_a_batch(values.shape)
    wanted = (spec.channels, *(values.shape[-2:] if spec.varies else spec.size))
    if values.shape != wanted:
        plain = "the photo as uint8 or as a PIL image"
        if spec.has_bands:
            plain = "the bands as a NumPy array"
        raise UserError(
            f"A float tensor counts as preprocessed, but its shape is {values.shape} and the model "
            f"takes {wanted}, with the channels first; give {plain}, or preprocess it."
        )
    warnings = checked_tensor(values, spec)
    image = Image.fromarray((255 * as_seen(values, spec)).round().astype(np.uint8))
    return Picture(image, warnings, preprocessed=values)


def checked_tensor(values: Preprocessed, spec: InputSpec) -> tuple[str, ...]:
    """Refuse a tensor that is not finite, and give a warning if it hardly is a network's input."""
    if not np.isfinite(values).all():
        raise UserError("The tensor holds NaN or infinity.")
    if spec.intensity not in (None, "minmax"):  # Its levels have no bounds.
        return ()
    black, white = ((end - np.array(spec.mean)) / spec.std for end in (0, 1))
    doubt = None
    if np.abs(values).max() > _FAR_OUTSIDE * np.abs([black, white]).max():
        doubt = "its values are far outside those that the model's preprocessing gives"
    elif black.max() < 0 <= values.min() and values.max() <= 1:
        doubt = "all its values are from 0 to 1, as if the mean and std had not been applied"
    return (f"The tensor was taken as preprocessed, but {doubt}.",) if doubt else ()


def _is_a_batch(shape: tuple[int, ...]) -> UserError:
    return UserError(f"The shape {shape} is a batch's; give one image, or use explain_many.")


def as_file(image: ImageSource) -> bytes:
    """Make a file that is read as the image itself would be.

    Stored records know an image in memory by this file's digest, so keep its bytes as they are.
    """
    if isinstance(image, str | Path):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {Path(image).name!r}: {error.strerror}.") from error
    if isinstance(image, bytes):
        return image
    if (nifti := _nifti_file(image)) is not None:
        return nifti
    if (dicom := _dicom_file(image)) is not None:
        return dicom
    if not (isinstance(image, Image.Image) or is_array(image)):
        raise not_an_image(image)
    if is_array(image) and (volume := _preprocessed_volume(image)) is not None:
        return bytes(safetensors.numpy.save({_KEY: volume}))
    if (samples := samples_of(image)) is not None:
        np.save(file := io.BytesIO(), samples)
        return file.getvalue()
    meant = image if isinstance(image, Image.Image) else interpreted(image)
    if isinstance(meant, np.ndarray):
        return bytes(safetensors.numpy.save({_KEY: meant}))
    if data := unread_file(meant):
        return data
    if not meant.width or not meant.height:
        raise UserError("The image has no pixels; check how it was cropped or resized.")
    exif, file = _exif_of(meant), io.BytesIO()
    if meant.mode in _PNG_MODES:
        meant.save(file, "PNG", exif=exif, compress_level=1)
    else:
        meant = meant.convert("RGB") if meant.mode in ("YCbCr", "HSV", "RGBX") else meant
        meant.save(file, "TIFF", exif=exif, compression="raw")
    return file.getvalue()


def _nifti_file(image: Any) -> bytes | None:
    """Write nibabel's image with its values as they are, and not scaled anew to its stored type."""
    if not is_nifti_image(image):
        return None
    values, nibabel = np.asarray(image.dataobj), sys.modules["nibabel"]
    is_second_version = isinstance(image.header, nibabel.Nifti2Header)
    one_file = nibabel.Nifti2Image if is_second_version else nibabel.Nifti1Image
    return bytes(one_file(values, image.affine, image.header).to_bytes(dtype=values.dtype))


def _dicom_file(image: Any) -> bytes | None:
    """Write pydicom's dataset. A program that has one has imported pydicom."""
    pydicom = sys.modules.get("pydicom")
    if not (pydicom and isinstance(image, pydicom.Dataset)):
        return None
    image.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _preprocessed_volume(array: Array) -> Preprocessed | None:
    """Give a float tensor that is (C, D, H, W) or (1, C, D, H, W), and no batch of one image."""
    if isinstance(array, np.ndarray) or not array.is_floating_point():
        return None
    if array.ndim != (5 if array.shape[:1] == (1,) else 4):
        return None
    return np.array(array.detach().cpu().float().numpy().reshape(array.shape[-4:]), order="C")


def as_quick_file(image: ImageSource, *, compress: bool) -> bytes:
    """Do as `as_file` does, but faster for a large photo, where nothing stores the file's digest.

    Without `compress`, its pixels are written as they are, which is faster still.
    """
    photo = as_photo(image)
    if photo is None or not _is_large_and_plain(photo):
        return as_file(image)
    if data := unread_file(photo):
        return data
    exif, file = _exif_of(photo), io.BytesIO()
    if compress or photo.width * photo.height > _MOST_RAW_PIXELS:
        return photo_png(photo, exif)
    photo.save(file, "TIFF", exif=exif, compression="raw")
    return file.getvalue()


def as_photo(image: object) -> Image.Image | None:
    """Give a PIL image, or an array that is a photo, as a PIL image. Anything else gives None."""
    if is_array(image) and (
        samples_of(image) is not None or _preprocessed_volume(image) is not None
    ):
        return None
    meant = interpreted(image) if is_array(image) else image
    return meant if isinstance(meant, Image.Image) else None


def _is_large_and_plain(photo: Image.Image) -> bool:
    is_plain = photo.mode in ("L", "RGB") and not photo.has_transparency_data
    return is_plain and photo.width * photo.height > _LARGE_PIXELS


def _exif_of(image: Image.Image) -> Image.Exif:
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation(image)
    return exif


def orientation(image: Image.Image) -> Any:
    """Read the EXIF tag that says how the image is to be turned, which is 1 for not at all."""
    image.load()  # Loading applies a TIFF's tag, and removes it.
    return image.getexif().get(Tag.Orientation, 1)


def is_tensor_file(head: bytes) -> bool:
    return head.startswith(b'{"%s"' % _KEY.encode(), 8)


def preprocessed_in(data: bytes) -> Preprocessed | None:
    """The input in a file that `as_file` made of a float tensor, or None for any other file."""
    if not is_tensor_file(data):
        return None
    try:
        return np.array(safetensors.numpy.load(data)[_KEY], np.float32)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError("The tensor's file is damaged; send it again.") from error


def npy_in(data: bytes) -> NDArray[Any] | None:
    """Read the array in a .npy file, or give None for any other file."""
    if identify(data) != "NumPy":
        return None
    with reporting_damage(".npy file"):
        return np.asarray(np.load(io.BytesIO(data)))


def not_an_image(value: object) -> TypeError:
    kind = type(value)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    return TypeError(f"give a path, bytes, a PIL image, an array or a tensor, not a {name}")
