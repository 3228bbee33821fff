"""A comparison's documents, read back by parsers of their formats."""

from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from gradsight.app.analyses.compare.documents import documents, pictured
from gradsight.app.analyses.compare.measured import ChangedPair, ComparePictures, MapPair
from gradsight.app.analyses.compare.record import CompareRecord
from support.comparisons import answers, compared, mark, mark_trials

ODD = '<script>x</script> | *a* _b_ `c` [d](e) ![f](g) &amp; ~~h~~ "]]>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def files_of(label):
    images = answers(label, 10, 20) + answers("b", 28, 0, 2)
    for number, image in enumerate(images):
        image.map_distance = number / 100
    finding = mark(mark_trials(8), mark_trials(2), label)
    record = compared(images, findings=[finding], plan={"forbid": [label]}, name=label)
    gray = Image.new("RGB", (40, 40))
    maps = {position: MapPair(gray, gray, gray) for position in pictured(record)}
    pictures = ComparePictures(maps, {label: [ChangedPair(label, gray, gray)]})
    return record, documents(record, pictures)


def rendered(files, name):
    if name == "summary.md":
        return Page(MarkdownIt().enable(["table", "strikethrough"]).render(files[name]))
    return Page(files[name])


@pytest.mark.parametrize("name", ["report.html", "summary.md"])
def test_a_users_text_stays_text(name):
    record, files = files_of(ODD)
    page = rendered(files, name)
    assert page.tags == rendered(files_of("A")[1], name).tags
    assert ODD in page.text
    assert record.summary in page.text


def test_a_line_break_or_a_mention_in_a_name_does_nothing_in_markdown():
    _, files = files_of("x\n# y @team https://example.org")
    assert rendered(files, "summary.md").tags == rendered(files_of("A")[1], "summary.md").tags
    assert "@team" not in files["summary.md"]
    assert "https://" not in files["summary.md"]


def test_of_many_classes_only_those_that_changed_are_listed():
    images = [image for n in range(20) for image in answers(f"c{n}", 2, broken=n == 7)]
    summary = documents(compared(images), ComparePictures())["summary.md"]
    assert [n for n in range(20) if f"| c{n} |" in summary] == [7]
    assert "All 20 classes are in" in summary


def test_junit_has_a_case_for_each_check():
    record, files = files_of(ODD)
    suite = ElementTree.fromstring(files["junit.xml"]).find("testsuite")
    assert [case.get("name") for case in suite.iter("testcase")] == [c.name for c in record.checks]
    assert [each.get("message") for each in suite.iter("failure")] == record.gate.reasons
    assert suite.get("failures") == str(len(record.gate.reasons))


def test_junit_spells_out_what_xml_cannot_hold():
    _, files = files_of("bell\x07")
    assert (
        ElementTree.fromstring(files["junit.xml"]).find(".//testcase").get("name").endswith("x07")
    )


def test_the_record_is_read_back_whole():
    record, files = files_of("A")
    assert CompareRecord.model_validate_json(files["compare.json"]) == record


def test_the_pictures_are_of_changed_answers_and_of_the_furthest_maps():
    record, _ = files_of("A")
    names = [record.images[position].name for position in pictured(record)]
    assert names[:6] == ["A/29.png", "A/28.png", "A/27.png", "A/26.png", "b/29.png", "b/28.png"]
    assert names[6:] == ["b/27.png", "b/26.png", "b/25.png", "b/24.png"]
