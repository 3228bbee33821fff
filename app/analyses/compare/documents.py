"""A comparison's files: its record, and a document each for a reviewer, a pull request and CI."""

from collections.abc import Iterator

from gradsight.app.analyses.compare.measured import ComparePictures
from gradsight.app.analyses.compare.record import JUNIT, RECORD, REPORT, SUMMARY, CompareRecord
from gradsight.app.analyses.compare.report.junit import junit
from gradsight.app.analyses.compare.report.markdown import markdown
from gradsight.app.analyses.compare.report.view import ComparisonView
from gradsight.app.analyses.examples import CaptionedPicture, ImageVersions
from gradsight.app.analyses.pages import templates


def pictured(record: CompareRecord) -> list[int]:
    """List the positions of the images whose maps the report shows."""
    view = ComparisonView(record)
    return [*view.changed_positions, *view.distant_positions]


def documents(record: CompareRecord, pictures: ComparePictures) -> dict[str, str]:
    view = ComparisonView(record, pictures)
    page = templates("gradsight.app.analyses.compare.report").get_template("report.html")
    return {
        RECORD: record.model_dump_json(indent=1),
        REPORT: page.render(view=view),
        SUMMARY: markdown(view),
        JUNIT: junit(record),
    }


def examples(record: CompareRecord, pictures: ComparePictures) -> Iterator[ImageVersions]:
    """Caption the report's pictures for the page: each finding's change, and both models' maps."""
    for finding, pairs in pictures.findings.items():
        for pair in pairs[:1]:
            control = CaptionedPicture.of("Control", pair.control)
            changed = CaptionedPicture.of("Changed", pair.changed)
            yield ImageVersions(name=pair.name, pictures=[control, changed], finding=finding)
    for position in pictured(record):
        if drawn := pictures.maps.get(position):
            image = record.images[position]
            truths = ", ".join(image.truths) or None
            versions = [
                CaptionedPicture.of("True class" if truths else "Image", drawn.picture, truths),
                CaptionedPicture.of("Old", drawn.old, image.old.predicted),
                CaptionedPicture.of("New", drawn.new, image.new.predicted),
            ]
            yield ImageVersions(name=image.name, pictures=versions)
