"""ROAD's imputation against a direct sparse solve, in time and in result. It needs scipy.

Both solve the same equations for one colour photo of 224 pixels. Times are medians of CPU time.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from PIL import Image

from gradsight.app.samples import SAMPLES
from gradsight.explain.methods.imputation import imputed
from gradsight.models import InputSpec
from gradsight.models.inputs.preprocessing import preprocess

SIDE = 224


def directly(image: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """One LU factorisation serves all the channels."""
    line = scipy.sparse.diags([1.0, 2.0, 1.0], [-1, 0, 1], shape=(SIDE, SIDE))
    neighbours = scipy.sparse.kron(line, line, format="csr")
    gone, pixels = hidden.ravel(), image.reshape(len(image), -1).T.astype(float)
    rows = (scipy.sparse.diags(neighbours @ np.ones(gone.size)) - neighbours).tocsr()[gone]
    factors = scipy.sparse.linalg.splu(rows[:, gone].tocsc())
    pixels[gone] = factors.solve(-rows[:, ~gone] @ pixels[~gone])
    return pixels.T.reshape(image.shape)


def masks() -> dict[str, np.ndarray]:
    def patches(side: int, share: float) -> np.ndarray:
        count = (SIDE // side) ** 2
        cells = np.random.default_rng(0).permutation(count) < round(share * count)
        return cells.reshape(SIDE // side, -1).repeat(side, 0).repeat(side, 1)

    return {
        "One window of 7 px": patches(7, 1 / 1024),
        "Half of the single pixels": patches(1, 0.5),
        "Half of the 16 px patches": patches(16, 0.5),
        "15 in 16 of those patches": patches(16, 15 / 16),
    }


def milliseconds(work: Callable[[], object]) -> float:
    return 1000 * statistics.median(
        timeit.repeat(work, timer=time.process_time, number=1, repeat=9)
    )


def main() -> None:
    with Image.open(next(iter(SAMPLES.values()))) as photo:
        image = preprocess(photo, InputSpec((SIDE, SIDE)))[0].numpy()
    print("| Hidden | Gradsight | scipy's `splu` | Largest difference |\n|---|---|---|---|")
    for name, hidden in masks().items():
        ours, theirs = (partial(solve, image, hidden) for solve in (imputed, directly))
        times = " | ".join(f"{milliseconds(work):.1f} ms" for work in (ours, theirs))
        print(f"| {name} | {times} | {np.abs(ours() - theirs()).max():.0e} |")


if __name__ == "__main__":
    main()
