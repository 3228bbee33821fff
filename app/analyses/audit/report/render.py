"""Filling in the audit's page."""

from collections import defaultdict

from gradsight.app.analyses.audit.options import GAIN, RANDOMISATION
from gradsight.app.analyses.audit.pictures import Exhibits
from gradsight.app.analyses.audit.record import UNUSED, AuditRecord, Exclusion, settings_text
from gradsight.app.analyses.audit.report.axes import Axis
from gradsight.app.analyses.pages import templates
from gradsight.app.analyses.scorer import USABLE


def render(record: AuditRecord, exhibits: Exhibits) -> str:
    findings = record.verdicts
    methods = {name: finding for name, finding in findings.items() if not finding.control}
    controls = {name: finding for name, finding in findings.items() if finding.control}
    gains = [finding.scores[GAIN] for finding in findings.values()]
    curves = [y for f in findings.values() for curve in f.curves.values() for y in curve]
    environment = templates("gradsight.app.analyses.audit.report")
    environment.filters["settings"] = settings_text
    page = environment.get_template("report.html")
    return page.render(
        record=record,
        exhibits=exhibits,
        methods=methods,
        controls=controls,
        leader=next(iter(methods)),
        beside=[b for b in record.plan.benchmarks if b not in (GAIN, RANDOMISATION, USABLE)],
        best_control=max(finding.scores[GAIN].mean or 0 for finding in controls.values()),
        gain_axis=Axis.for_intervals(gains),
        curve_axis=Axis.around(curves),
        excluded=[image for image in record.images if image.excluded not in (None, UNUSED)],
        unscored=_by_cause(record.exclusions),
        labelled=sum(i.truth is not None and not i.excluded for i in record.images),
        scale=_scale(record),
        explained=_explained(record),
        misclassified=sum(image.misclassified for image in record.images),
    )


def _by_cause(exclusions: list[Exclusion]) -> dict[tuple[str, str, int], list[str]]:
    """The benchmarks that share a method, a reason and a count, as those of an empty map do."""
    grouped = defaultdict(list)
    for each in exclusions:
        grouped[each.method, each.reason, each.count].append(each.benchmark)
    return grouped


def _scale(record: AuditRecord) -> str:
    """What the removal curves show."""
    task = record.model.task
    if task == "regression" and record.plan.sign in (None, "absolute"):
        return "the output's nearness to the whole image's, from 1 to 0"
    return {
        "classification": "the explained class's probability",
        "detection": "the detection's score",
    }.get(task, "the explained number, scaled from 0 to 1 across its range on that image")


def _explained(record: AuditRecord) -> str:
    plan = record.plan
    index = plan.target and plan.target.removeprefix("index:")
    what = f"class {index}" if index else "the commonest class"
    where = f"the box {list(plan.box)}" if plan.box else "its predicted pixels"
    return {
        "regression": f"output {index or 0}",
        "embedding": f"the cosine with {repr(plan.text) if plan.text else 'the reference'}",
        "segmentation": f"the mean logit of {what} over {where}",
        "detection": f"the score of each image's detection {plan.detection or 0}",
    }.get(record.model.task, "")
