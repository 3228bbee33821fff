"""From a DICOM image's stored values to those of the modality, and on to what a viewer shows.

The steps are those of the standard's grayscale pipeline (PS3.3 C.11): the modality's rescale or
table, the VOI window or table, and the presentation table or inversion.
"""

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.pixels.processing import apply_color_lut

from gradsight.app.imaging.depth import Samples, scale, to_8_bits, unstated_range
from gradsight.app.imaging.dicom_tables import LookupTable, read_table

# In these, the modality's table leads back to the beam's intensity, and is not for display.
_SHOWN_AS_STORED = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)


class DicomFrame:
    """One frame of a file. What has to be assumed about it is added to `warnings`."""

    def __init__(
        self, stored: Samples, dataset: Dataset, warnings: list[str], index: int = 0
    ) -> None:
        self._stored, self._dataset, self._warnings = stored, dataset, warnings
        self._index = index
        bits = dataset.get("BitsStored") or 8 * stored.itemsize
        lowest = 0 if stored.dtype.kind == "u" else -(2 ** (bits - 1))
        self._stored_limits = (float(lowest), float(lowest + 2**bits - 1))
        #: In the modality's units, such as Hounsfield's.
        self.values, self._limits = self._in_modality_units()

    @property
    def is_plain_8_bit(self) -> bool:
        """Whether the values are levels from 0 to 255, as in any other 8-bit file."""
        return self._stored.dtype == np.uint8 and self._limits == (0, 255)

    def is_negative(self) -> bool:
        """Whether the lowest value is white. Two attributes say so, and both mean one inversion."""
        photometric = self._dataset.PhotometricInterpretation
        shape = str(self._dataset.get("PresentationLUTShape") or "").strip().upper()
        if (photometric, shape) in (("MONOCHROME1", "IDENTITY"), ("MONOCHROME2", "INVERSE")):
            self._warnings.append(
                f"The file's {photometric} and its PresentationLUTShape of {shape} disagree; "
                "the lowest values are taken for white."
            )
        return bool(photometric == "MONOCHROME1" or shape == "INVERSE")

    def gray(self) -> NDArray[np.uint8]:
        """The frame as a viewer shows it."""
        values, low, high = self._of_interest()
        if items := self._dataset.get("PresentationLUTSequence"):
            # This table replaces the inversion, and its entries span the whole of the VOI's output.
            table = self._table(items[0], (0, 0))
            positions = (values - low) * ((len(table.entries) - 1) / (high - low))
            return scale(table(positions), 0, table.highest)
        levels = scale(values, low, high)
        return 255 - levels if self.is_negative() else levels

    def palette_colors(self) -> NDArray[np.uint8]:
        dataset = self._dataset
        if "RedPaletteColorLookupTableData" not in dataset:  # The palette is in segments.
            count, first, _ = dataset.RedPaletteColorLookupTableDescriptor
            inputs = np.arange(first, first + (count or 2**16))
            palette = apply_color_lut(inputs, dataset)[..., :3]
            colors = palette[self._stored.astype(np.int32).clip(first, inputs[-1]) - first]
            return scale(colors, 0, 255 if palette.max() < 256 else 2**16 - 1)
        prefixes = (f"{color}PaletteColorLookupTable" for color in ("Red", "Green", "Blue"))
        tables = [self._table(dataset, self._stored_limits, prefix) for prefix in prefixes]
        # Some writers declare 16 bits and fill only the low 8, which would be a black palette.
        narrow = all(table.entries.max() < 256 for table in tables)
        highest = 255 if narrow else max(table.highest for table in tables)
        return scale(np.stack([table(self._stored) for table in tables], axis=-1), 0, highest)

    def _in_modality_units(self) -> tuple[Samples, tuple[float, float]]:
        """The values, and the lowest and highest that they could be."""
        if not self._dataset.PhotometricInterpretation.startswith("MONOCHROME"):
            return self._stored, self._stored_limits
        if self._dataset.get("SOPClassUID") in _SHOWN_AS_STORED:
            return self._stored, self._stored_limits
        settings = frame_settings(self._dataset, "PixelValueTransformationSequence", self._index)
        if items := settings.get("ModalityLUTSequence"):
            table = self._table(items[0], self._stored_limits)
            return table(self._stored), (0, table.highest)
        slope = (numbers(settings, "RescaleSlope") or [1])[0]
        intercept = (numbers(settings, "RescaleIntercept") or [0])[0]
        if slope == 0:
            raise ValueError("its rescale slope is 0")
        if (slope, intercept) == (1, 0):
            return self._stored, self._stored_limits
        low, high = sorted(limit * slope + intercept for limit in self._stored_limits)
        return self._stored.astype(np.float64) * slope + intercept, (low, high)

    def _of_interest(self) -> tuple[Samples, float, float]:
        """The output of the VOI step, and the two outputs that are the ends of the gray scale."""
        voi = frame_settings(self._dataset, "FrameVOILUTSequence", self._index)
        centers, widths = numbers(voi, "WindowCenter"), numbers(voi, "WindowWidth")
        if items := voi.get("VOILUTSequence"):
            if len(items) > 1:
                self._warnings.append(f"The file offers {len(items)} tables; the first is used.")
            table = self._table(items[0], self._limits)
            return table(self.values), 0, table.highest
        if centers and widths and widths[0] > 0:
            if len(centers) > 1:
                self._warnings.append(
                    f"The file offers {len(centers)} windows; the first is used "
                    f"(centre {centers[0]:g}, width {widths[0]:g})."
                )
            return _window(self.values, centers[0], widths[0], voi.get("VOILUTFunction"))
        if self.is_plain_8_bit:
            return self.values, 0.0, 255.0
        is_rescaled = self.values is not self._stored
        if is_rescaled or self._stored.dtype.kind != "u":
            raise unstated_range(self.values, "The DICOM file has no window")
        return to_8_bits(self._stored, self._dataset.BitsStored), 0.0, 255.0

    def _table(
        self, item: Dataset, inputs: tuple[float, float], prefix: str = "LUT"
    ) -> LookupTable:
        return read_table(
            item[f"{prefix}Descriptor"].value,
            item[f"{prefix}Data"].value,
            inputs=inputs,
            little_endian=self._dataset.file_meta.TransferSyntaxUID.is_little_endian,
            warnings=self._warnings,
        )


def frame_settings(dataset: Dataset, keyword: str, index: int) -> Dataset:
    """Find a frame's settings, which enhanced files keep in functional groups and others on top."""
    places = {"PerFrameFunctionalGroupsSequence": index, "SharedFunctionalGroupsSequence": 0}
    for groups, place in places.items():
        if dataset.get(groups) and (macro := dataset[groups][place].get(keyword)):
            settings: Dataset = macro[0]
            return settings
    return dataset


def _window(
    values: Samples, center: float, width: float, function: str | None
) -> tuple[Samples, float, float]:
    """Apply a window (C.11.2.1.2 and C.11.2.1.3). pydicom's does not say what range it yields."""
    if function == "SIGMOID":
        return np.tanh(2 * (values - center) / width), -1, 1
    if function != "LINEAR_EXACT" and width >= 1:
        center, width = center - 0.5, width - 1
    if width == 0:
        return (values > center).astype(np.uint8), 0, 1
    return values, center - width / 2, center + width / 2


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    value = dataset.get(keyword)
    values = value if isinstance(value, MultiValue) else [value]
    return [float(number) for number in values if number not in (None, "")]
