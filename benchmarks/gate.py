"""How often compare's gate fails an equally good model, and how often it stops a worse one.

A model is right on an image if a normal draw is under the quantile of its accuracy. A share of that
draw, `shared`, is the difficulty of the image and its class, which both models meet. At 0 the two
err independently, and at 0.9 mostly on the same images.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from statistics import NormalDist

import numpy as np
from scipy import stats

from gradsight.app.analyses.gate.accuracy import PairedImage, accuracy_checks
from gradsight.app.analyses.gate.counts import LARGE_FALL, MOST_MISSED
from gradsight.app.analyses.gate.scores import score_checks

OF_THE_CLASS = 0.3  # The share of the difficulty that is the same for all images of a class.
SCORES = 3


@dataclass(frozen=True)
class Pairs:
    classes: int
    images: int
    accuracy: float
    shared: float
    fall: float = 0
    loses_class: bool = False

    def rightness(self, draws):
        """Draw the images' classes, and whether each model is right on each."""
        truths = np.arange(self.images) % self.classes
        of_class = draws.normal(size=self.classes)
        of_class = (of_class - of_class.mean()) / of_class.std()
        difficulty = OF_THE_CLASS**0.5 * of_class[truths]
        difficulty += (1 - OF_THE_CLASS) ** 0.5 * draws.normal(size=self.images)
        luck = draws.normal(size=(2, self.images))
        old, new = self.shared**0.5 * difficulty + (1 - self.shared) ** 0.5 * luck
        quantile = NormalDist().inv_cdf
        was_right, is_right = (
            old < quantile(self.accuracy),
            new < quantile(self.accuracy - self.fall),
        )
        if self.loses_class:
            is_right[truths == 0] = False
        return truths, was_right, is_right

    def checks(self, draws):
        """Draw a pair of models, and give the gate's checks of their accuracy and scores."""
        truths, was_right, is_right = (each.tolist() for each in self.rightness(draws))
        images = [
            PairedImage("", (str(truth),), True, was, str(truth) if now else "another")
            for truth, was, now in zip(truths, was_right, is_right, strict=True)
        ]
        # Skewed scores of equal means. The last is 0 or 1, as localisation is.
        scores = draws.beta(5, 2, (SCORES, self.images, 1)) * draws.beta(
            8, 2, (SCORES, self.images, 2)
        )
        scores[-1] = scores[-1] > 0.5
        named = {str(n): list(map(tuple, each.tolist())) for n, each in enumerate(scores)}
        return accuracy_checks(images) + score_checks(named)

    def rates(self, runs, seed):
        """Give the share of the pairs that fail, and of those that fail only for too few images."""
        draws, failed, too_few = np.random.default_rng(seed), 0, 0
        for _ in range(runs):
            failures = [check for check in self.checks(draws) if not check.passed]
            failed += bool(failures)
            too_few += bool(failures) and all(check.images_needed for check in failures)
        return failed / runs, too_few / runs

    def differing(self):
        """Give the share of the images on which only one of the models is right."""
        draws = np.random.default_rng(0)
        return np.mean([np.not_equal(*self.rightness(draws)[1:]) for _ in range(500)])


def outcomes(images):
    """List every possible count of broken images, and of fixed ones."""
    broken, differing = np.triu_indices(images + 1)
    return broken, differing - broken


def chances(images, differing, fall):
    """Give the chance of each of the `outcomes`, for models that differ on this share of images."""
    broken, fixed = outcomes(images)
    of_count = stats.binom.pmf(broken + fixed, images, differing)
    return of_count * stats.binom.pmf(broken, broken + fixed, (1 + fall / differing) / 2)


def fewest_failures(images, differing):
    """Give the least share of equal pairs that a test fails, if it stops 90% of any worse pair.

    Against one worse pair, the best test fails the outcomes in the order of their likelihood ratio
    (Neyman and Pearson). The pair that is hardest to tell from the equal one gives the bound.
    """
    equal, bounds = chances(images, differing, 0), []
    for worse_differing in np.arange(LARGE_FALL, 0.5, 0.005):
        worse = chances(images, worse_differing, LARGE_FALL)
        order = np.argsort(-worse / (equal + 1e-300))
        bounds.append(np.interp(1 - MOST_MISSED, worse[order].cumsum(), equal[order].cumsum()))
    return max(bounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    settings = [(0.95, 0.9), (0.9, 0.9), (0.9, 0.6), (0.9, 0), (0.8, 0.6), (0.85, 0), (0.8, 0)]
    print("classes images accuracy shared differing | equal fail (too few)  bound | worse stopped")
    for number, (classes, (accuracy, shared)) in enumerate(product((2, 100), settings)):
        equal, seed = Pairs(classes, 200, accuracy, shared), (given.seed, number)
        failed, too_few = equal.rates(given.runs, seed)
        stopped, _ = Pairs(classes, 200, accuracy, shared, fall=0.1).rates(given.runs, seed)
        differing = equal.differing()
        bound = fewest_failures(200, differing)
        print(
            f"{classes:7} {200:6} {accuracy:8} {shared:6} {differing:9.1%} | "
            f"{failed:10.1%} ({too_few:7.1%}) {bound:6.1%} | {stopped:.1%}"
        )
    print("\nclasses images accuracy shared | equal fail | one class lost stopped")
    larger = product(((2, 1000), (100, 500), (100, 1000)), ((0.9, 0.6), (0.7, 0)))
    for number, (size, setting) in enumerate(larger):
        seed = (given.seed, 100 + number)
        failed, _ = Pairs(*size, *setting).rates(given.runs // 2, seed)
        stopped, _ = Pairs(*size, *setting, loses_class=True).rates(given.runs // 10, seed)
        print(*(f"{each:7}" for each in (*size, *setting)), f"| {failed:10.1%} | {stopped:.1%}")


if __name__ == "__main__":
    main()
