"""How long an audit will take, said before it starts."""

from dataclasses import replace

from gradsight.app.analyses.audit.analysis import AuditAnalysis
from gradsight.app.analyses.audit.options import RANDOMISATION
from gradsight.app.analyses.timing import seconds_a_pass
from gradsight.explain import Benchmark, Robustness


def expected_seconds(analysis: AuditAnalysis, images: int) -> float:
    """From the passes that an image takes, and a moment's timing of this model on its device.

    Shared passes are counted in full, so it errs on the long side.
    """
    served, size = analysis.served, analysis.served.model.input.size
    benchmarks = analysis.scorer.benchmarks
    on_network = on_copies = 0
    for name, explainer in analysis.scorer.explainers.items():
        costs = {n: _usual(b).passes(size, explainer) for n, b in benchmarks.items()}
        randomised = costs.pop(RANDOMISATION)
        on_copies += randomised if name in analysis.methods else 0
        on_network += explainer.passes(size) + sum(costs.values())
    a_pass = on_a_copy = seconds_a_pass(served, served.network)
    if served.runner.layered_network(served.samples()) is None:  # The copies then run plainly.
        on_a_copy = seconds_a_pass(served, served.runner.original)
    an_image = on_network * a_pass + on_copies * on_a_copy
    return (images + 1) * an_image  # The report's pictures cost about as much as an image.


def _usual(benchmark: Benchmark) -> Benchmark:
    """Robustness states its cost with every perturbation drawn again, but few really are."""
    return replace(benchmark, threshold=None) if isinstance(benchmark, Robustness) else benchmark
