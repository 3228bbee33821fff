"""DICOM's lookup tables: modality, VOI, presentation and palette (PS3.3 C.11 and C.7.6.3.1.5).

pydicom's functions hold the index in the type of the entries or of the pixels, where it wraps
around, and they cannot unpack 8-bit entries that are stored two to a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradsight.app.imaging.depth import Samples

_WORD = 2**16


@dataclass(frozen=True)
class LookupTable:
    entries: NDArray[np.uint16]
    first: int  #: The input that maps to the first entry.
    highest: int  #: The highest output that the entries' depth allows.

    def __call__(self, values: Samples) -> NDArray[np.uint16]:
        """Look up each value. One beyond either end of the table takes that end's entry."""
        index = np.nan_to_num(np.rint(values.astype(np.float64)) - self.first)
        found: NDArray[np.uint16] = self.entries[index.clip(0, len(self.entries) - 1).astype(int)]
        return found


def read_table(
    descriptor: Sequence[int],
    data: bytes | int | Sequence[int],
    *,
    inputs: tuple[float, float],
    little_endian: bool,
    warnings: list[str],
) -> LookupTable:
    """`inputs` are the lowest and highest values that the table could be given."""
    count, first, bits = (number % _WORD for number in descriptor)
    count = count or _WORD
    entries = _entries(data, count, bits, little_endian)
    # A file with implicit types does not say whether the first input is signed. It has the sign of
    # the table's inputs, which a rescale may have made different from that of the pixels.
    middle = sum(inputs) / 2
    if first >= _WORD // 2:
        first = min(first, first - _WORD, key=lambda start: abs(start + count / 2 - middle))
    if (needed := int(entries.max()).bit_length()) > bits:
        warnings.append(
            f"A lookup table declares {bits} bits an entry but uses {needed}, "
            f"so it is read as having {needed}."
        )
    return LookupTable(entries, first, 2 ** max(bits, needed) - 1)


def _entries(
    data: bytes | int | Sequence[int], count: int, bits: int, little_endian: bool
) -> NDArray[np.uint16]:
    if isinstance(data, bytes):
        words = np.frombuffer(data, "<u2" if little_endian else ">u2").astype(np.uint16)
    else:
        words = np.array(data, ndmin=1).astype(np.uint16)
    # 8-bit entries should come two to a word, low byte first, but some writers give each a word.
    if bits <= 8 and len(words) < count:
        words = words.astype("<u2").view(np.uint8).astype(np.uint16)
    if len(words) < count:
        raise ValueError(f"a lookup table has {len(words)} of its {count} entries")
    return words[:count]
