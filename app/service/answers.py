"""What `predict` and `explain` give, here or from a server. None of it needs torch."""

import base64
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field, TypeAdapter

from gradsight.app.datasets.input_values import MOST_SHOWN
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_file, is_array
from gradsight.app.imaging.draw import Canvas, aligned, aligned_strips
from gradsight.app.imaging.erase import EraseSource
from gradsight.app.imaging.geotiff import Georeference, geotiff_bytes
from gradsight.app.imaging.png import png_bytes
from gradsight.app.imaging.pyramid import TiledCanvas
from gradsight.app.imaging.volumes.aligning import aligned_nifti, aligned_volume
from gradsight.app.imaging.volumes.canvas import VolumeCanvas
from gradsight.app.imaging.volumes.sheets import Slices, all_slices
from gradsight.app.options.analyses import Sign
from gradsight.app.plain import plain
from gradsight.app.service.band_effects import BandEffect
from gradsight.app.service.erasing import BRIGHTEST_SHARE, RandomPart, brightest_part
from gradsight.app.settings import Task
from gradsight.explain.geometry import Frame, PixelBox, Region, VolumeRegion
from gradsight.models.inputs.further import plain_numbers
from gradsight.models.inputs.voxel_grid import VoxelGrid

if TYPE_CHECKING:
    from gradsight.models.tasks.base import Found


class Prediction(BaseModel):
    index: int
    label: str
    probability: float | None
    value: float | None = Field(
        None,
        description="A logit, a regression's output, a cosine, a mean logit or a detection's "
        "score. A target's is the number that was explained.",
    )
    box: PixelBox | None = Field(
        None, description="In the upright upload's pixels.", exclude_if=lambda box: box is None
    )
    area: float | None = Field(
        None, description="In those pixels.", exclude_if=lambda area: area is None
    )

    @classmethod
    def of(cls, found: "Found") -> Self:
        return cls(**vars(found))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump()


class Vector(list[float]):
    """An embedding that knows its model, so that another model can refuse it."""

    sha256: str = ""
    space: str | None = None


class Predictions(list[Prediction]):
    """A list that also says which model gave it.

    It holds the five likeliest classes, a regression's outputs, the classes of a segmentation by
    area, or the detections, best first. An embedding has its `vector`, and with a `reference` or a
    `text` the cosine as its one prediction. A segmentation's `mask` has each pixel's class, and the
    largest number of its type where there is none; a volume's is on its file's own voxels.
    Its `default_target` is the class that `explain` takes, for the same `box`, if given none.
    `control` and `matches` answer those options.
    """

    def __init__(
        self,
        predictions: Iterable[Prediction],
        model: str,
        sha256: str,
        warnings: list[str],
        task: Task = "classification",
        vector: list[float] | None = None,
        mask: NDArray[Any] | None = None,
        space: str | None = None,
        control: RandomPart | None = None,
        matches: list[int | None] | None = None,
        default_target: int | None = None,
    ) -> None:
        super().__init__(predictions)
        self.model, self.sha256, self.warnings = model, sha256, warnings
        self.task, self.mask, self.space = task, mask, space
        self.control, self.matches = control, matches
        self.default_target = default_target
        self.vector = None if vector is None else Vector(vector)
        if self.vector is not None:
            self.vector.sha256, self.vector.space = sha256, space

    @classmethod
    def from_dict(cls, answer: Mapping[str, Any]) -> Self:
        predictions, mask = map(Prediction.model_validate, answer["predictions"]), None
        if "mask_png" in answer:
            with Image.open(io.BytesIO(base64.b64decode(answer["mask_png"]))) as picture:
                mask = np.asarray(picture)
        if "mask_npz" in answer:
            with np.load(io.BytesIO(base64.b64decode(answer["mask_npz"]))) as arrays:
                mask = arrays["mask"]
        control = answer.get("control")
        return cls(
            predictions,
            answer["model"],
            answer["sha256"],
            answer["warnings"],
            answer["task"],
            vector=answer.get("vector"),
            mask=mask,
            space=answer.get("space"),
            control=control and RandomPart.model_validate(control),
            matches=answer.get("matches"),
            default_target=answer.get("default_target"),
        )

    def to_dict(self) -> dict[str, Any]:
        """The answer of `/v1/predict`."""
        answer = {name: value for name, value in vars(self).items() if value is not None}
        if self.mask is not None and self.mask.ndim == 3:
            np.savez_compressed(file := io.BytesIO(), mask=answer.pop("mask"))
            answer["mask_npz"] = base64.b64encode(file.getvalue()).decode()
        elif self.mask is not None:
            Image.fromarray(answer.pop("mask")).save(file := io.BytesIO(), "PNG")
            answer["mask_png"] = base64.b64encode(file.getvalue()).decode()
        return plain(answer | {"predictions": list(self)})


@dataclass(frozen=True)
class Saliency:
    """A map and all that goes with it. In a notebook it shows as its overlay."""

    model: str
    method: str  #: For `auto`, the method that it picked.
    params: dict[str, Any]
    seed: int
    sign: Sign
    legend: str  #: How to read the overlay's colours.
    predictions: list[Prediction]
    target: Prediction  #: With `weights`, the class of the largest weight.
    versus: Prediction | None
    size: tuple[int, int]  #: The upright image's width and height.
    region: Region
    details: dict[str, Any]
    warnings: list[str]
    map: NDArray[np.float32] = field(repr=False)  #: (H, W) or (D, H, W), on the input's grid.
    channels: NDArray[np.float32] | None = field(repr=False)  #: (C, H, W), signed.
    _canvas: Canvas | VolumeCanvas = field(repr=False)
    sha256: str = ""  #: Of the model's weights.
    task: Task = "classification"
    bands: list[BandEffect] | None = None  #: How much each mattered, if the model takes bands.
    georeference: Georeference | None = field(default=None, repr=False)  #: A GeoTIFF's tags.
    #: A scan's or a clip's voxels. `size` and `region` are of that, turned as the model takes it.
    volume: VoxelGrid | None = None
    #: By name, each further input's signed attribution, in the shape of its value.
    inputs: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False)
    input_values: dict[str, Any] = field(default_factory=dict, repr=False)  #: Those that it had.

    @cached_property
    def overlay(self) -> Image.Image:
        return self._canvas.overlay(self.map, signed=self.sign == "signed")

    @cached_property
    def heatmap(self) -> Image.Image:
        return self._canvas.heatmap(self.map, signed=self.sign == "signed")

    @cached_property
    def aligned(self) -> NDArray[np.float32]:
        """The map at the upright image's own size, and NaN where the model did not look.

        A volume's is on its file's own voxels, in its own axis order.
        """
        if self.volume is not None:
            return aligned_volume(self.map, self.region, self.volume)
        return aligned(self.map, self.region, self.size)

    @property
    def has_nifti(self) -> bool:
        """Whether the image is a scan with a place, from a NIfTI file or a DICOM series."""
        return isinstance(self._canvas, VolumeCanvas) and self._canvas.placement is not None

    def to_nifti(self) -> bytes:
        """Give `aligned` as a .nii.gz file, which lies on the scan in any viewer."""
        return b"".join(self.nifti_pieces())

    def nifti_pieces(self) -> Iterator[bytes]:
        """Do as `to_nifti` does, a few slices at a time."""
        canvas = self._canvas
        if not isinstance(canvas, VolumeCanvas) or canvas.placement is None:
            raise UserError(
                "The image is no NIfTI file or DICOM series, so its map has no place in a scanner; "
                "ask for the aligned values instead (format=npy_aligned)."
            )
        return aligned_nifti(self.map, self.region, canvas.grid, canvas.placement)

    def slices(self, axis: int | None = None) -> Slices:
        """Draw all of a volume's slices across one of its file's axes, with and without the map."""
        if not isinstance(self._canvas, VolumeCanvas):
            raise UserError("Only a volume or a clip has slices; ask for the overlay instead.")
        return all_slices(self._canvas, self.map, axis, signed=self.sign == "signed")

    def to_geotiff(self) -> bytes:
        """Give `aligned` as a GeoTIFF file, which lies on the earth just where the image does."""
        if self.georeference is None:
            raise UserError(
                "The image is no GeoTIFF, so its map has no place on the earth; ask for the "
                "aligned values instead (format=npy_aligned)."
            )
        strips = aligned_strips(self.map, self.region, self.size)
        return geotiff_bytes(strips, self.size, self.georeference)

    def brightest(
        self, share: float = BRIGHTEST_SHARE, without: EraseSource | None = None
    ) -> list[tuple[int, int, int, int]]:
        """Give the boxes where the map is highest, for `erase`. They cover `share` of the region.

        `without` is a part to leave out, such as one that is erased already.
        """
        if self.volume is not None:
            raise UserError("brightest gives rectangles to erase, which a volume does not have.")
        height, width = self.map.shape
        frame = Frame(self.region, self.size, (height, width))
        return brightest_part(self.map, frame, share, without, signed=self.sign == "signed")

    def to_dict(self) -> dict[str, Any]:
        """The JSON answer of `/v1/saliency`, with `map` in place of the overlay."""
        return plain(self.about() | {"map": self.map})

    def brief_inputs(self) -> dict[str, Any]:
        """Give `inputs` for JSON, where an attribution of over 4,096 numbers is their sum."""
        brief = {n: x if x.size <= MOST_SHOWN else x.sum() for n, x in self.inputs.items()}
        return plain({name: plain_numbers(np.asarray(x)) for name, x in brief.items()})

    def about(self) -> dict[str, Any]:
        """All but the arrays and pictures, under the names that `/v1/saliency` gives them."""
        found = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        if self.inputs:
            found |= {"inputs": self.brief_inputs(), "input_values": self.input_values}
        width, height = found.pop("size")
        if self.bands is None:
            del found["bands"]
        if self.volume is None:
            del found["volume"]
        return found | {"image": {"width": width, "height": height}}

    def to_npz(self) -> bytes:
        """The whole result as a NumPy archive, which `from_npz` reads."""
        arrays: dict[str, Any] = {
            "answer": json.dumps(plain(self.about())),
            "map": self.map,
            "photo": np.asarray(self._canvas.gray),
        }
        optional: dict[str, Any] = {"channels": self.channels, "asked": self._canvas.asked}
        if isinstance(self._canvas, VolumeCanvas):
            optional |= self._canvas.arrays()
        if self.georeference:
            arrays["georeference"] = json.dumps(self.georeference)
        arrays |= {name: array for name, array in optional.items() if array is not None}
        arrays |= {f"inputs/{name}": values for name, values in self.inputs.items()}
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    @classmethod
    def from_npz(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            about = json.loads(arrays["answer"].item())
            size = about["image"]["width"], about["image"]["height"]
            canvas: Canvas | VolumeCanvas
            if grid := about.get("volume") and TypeAdapter(VoxelGrid).validate_python(
                about["volume"]
            ):
                region: Region = VolumeRegion(**about["region"])
                canvas = VolumeCanvas.from_arrays(arrays, grid, region)
            else:
                region = Region(**about["region"])
                canvas = Canvas.of_shrunk(Image.fromarray(arrays["photo"]), size, region)
                if tiles := about["details"].get("tiles"):
                    canvas = TiledCanvas.like(canvas, tiles["size"])
            bands, tags = about.get("bands"), arrays.get("georeference")
            about |= {
                "bands": bands and [BandEffect(**each) for each in bands],
                "georeference": None if tags is None else [*map(tuple, json.loads(tags.item()))],
                "predictions": [Prediction(**each) for each in about["predictions"]],
                "target": Prediction(**about["target"]),
                "versus": about["versus"] and Prediction(**about["versus"]),
                "size": size,
                "volume": grid,
                "region": region,
                "map": arrays["map"],
                "channels": arrays.get("channels"),
                "inputs": {name: arrays[f"inputs/{name}"] for name in about.get("inputs", ())},
                "input_values": about.get("input_values", {}),
                "_canvas": replace(canvas, asked=arrays.get("asked")),
            }
        return cls(**{each.name: about[each.name] for each in fields(cls)})

    def _repr_png_(self) -> bytes:
        return png_bytes(self.overlay)


def reference_content(given: Any) -> bytes:
    """Turn any of Python's values for `reference` into an image file, or a vector's JSON."""
    if isinstance(given, Predictions):
        given = given.vector or ()
    if isinstance(given, Vector):
        given = {"vector": given, "sha256": given.sha256, "space": given.space}
    elif is_array(given) and given.squeeze().ndim == 1:
        given = given.flatten()
    elif not isinstance(given, Mapping | list | tuple):
        return as_file(given)
    return json.dumps(given, default=lambda value: value.tolist()).encode()
