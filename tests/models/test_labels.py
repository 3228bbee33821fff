import csv
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.models import LabelError, Labels
from gradsight.models.labels.files import as_labels
from gradsight.models.labels.imagenet import imagenet_labels
from support import DATA, needs_data

PETS = ["cat", "guinea pig", "café"]


@pytest.mark.parametrize(
    ("text", "index"),
    [
        (1, 1),
        (np.int64(2), 2),
        (" 1 ", 1),
        ("CAT", 0),
        ("Guinea_Pig", 1),
        (unicodedata.normalize("NFD", "CAFÉ"), 2),
        ("Index: 2", 2),
        ("label:cat", 0),
    ],
)
def test_a_class_is_found_by_index_or_name(text, index):
    assert Labels(PETS).resolve(text) == index


@pytest.mark.parametrize(
    "text",
    [-1, 3, True, 1.0, None, "", "-1", "+1", "1.0", "²", "٢", "9" * 5000, "index:cat", "label:1"],
    ids=lambda text: repr(text)[:12],
)
def test_what_names_no_class_is_refused_briefly(text):
    with pytest.raises(LabelError, match="from 0 to 2") as caught:
        Labels(PETS).resolve(text)
    assert len(str(caught.value)) < 200


def test_a_number_too_long_to_print_is_refused():
    with pytest.raises(LabelError, match="from 0 to 2"):
        Labels(PETS).resolve(10**5000)


def test_a_number_is_refused_only_where_its_two_readings_differ():
    labels = Labels(["0", "1", "10", "2"])
    with pytest.raises(LabelError, match="index:2 or label:2"):
        labels.resolve("2")
    found = [labels.resolve(text) for text in ("1", "10", "index:2", "label:2", 2)]
    assert found == [1, 2, 2, 3, 2]


def test_case_decides_between_names_that_differ_in_nothing_else():
    labels = Labels(["ab", "AB"])
    assert [labels.resolve("ab"), labels.resolve("AB")] == [0, 1]
    with pytest.raises(LabelError, match="2 classes"):
        labels.resolve("Ab")


def test_imagenet_names_are_short_and_each_resolves_to_its_own_class():
    labels = imagenet_labels()
    assert labels[281] == "tabby"
    assert {labels.resolve(t) for t in ("Tabby Cat", "n02123045", "tabby, tabby cat")} == {281}
    assert [labels.resolve(name.upper()) for name in labels] == list(range(1000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crane", r"index:134.*index:517"),
        ("Cardigan", r"index:264.*index:474"),
        ("tabbby", "Did you mean 'tabby'"),
        ("retriever", "Did you mean .*golden retriever"),
    ],
)
def test_imagenet_refusals_offer_the_candidates(text, message):
    with pytest.raises(LabelError, match=message):
        imagenet_labels().resolve(text)


@needs_data
def test_synset_ids_agree_with_the_photos_labels():
    rows = list(csv.DictReader((DATA / "photos" / "labels.csv").read_text().splitlines()))
    found = [imagenet_labels().resolve(row["wnid"]) for row in rows]
    assert found == [int(row["class_index"]) for row in rows]


def test_synset_ids_as_labels_become_readable():
    assert list(as_labels(["n02123045", "n01440764"])) == ["tabby", "tench"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, unique_by=str.strip), st.text())
def test_any_name_resolves_explicitly_and_any_text_gives_a_class_or_one_line(names, text):
    labels = Labels(names)
    assert [labels.resolve(f"label:{name}") for name in names] == list(range(len(names)))
    try:
        outcome = labels.resolve(text) in range(len(names))
    except LabelError as error:
        outcome = len(str(error).splitlines()) == 1
    assert outcome


@pytest.mark.parametrize(
    "content",
    [
        "cat\nguinea pig\ncafé",
        "\ufeffcat \r\n\r\n guinea pig\r\ncafé\r\n\r\n",
        "cat\rguinea pig\rcafé\r",
        "cat\nguinea pig\ncafé\n".encode("utf-16"),
        '# pets\nLabel\n"cat"\n"guinea pig"\n"café"\n',
        "cat\nguinea pig\ncafé\n".encode("cp1252"),
        "cat, guinea pig, café\n",
        "guinea pig 1\ncat 0\ncafé 2\n",
        "café: 2\ncat: 0\nguinea pig: 1\n",
        "0. cat\n1. guinea pig\n2. café\n",
        ",0\n0,cat\n1,guinea pig\n2,café\n",
        ",name,id\n0,café,2\n1,cat,0\n2,guinea pig,1\n",
        "0 cat\n1 guinea pig\n2 café\n",
        "2: café\n0: cat\n1: guinea pig\n",
        "Pets;\nindex;name\n1;guinea pig\n0;cat\n2;café\n;\n",
        "name\tid\ncat\t0\nguinea pig\t1\ncafé\t2\n",
        "photos,name,index\n9,café,2.0\n8,cat,0.0\n7,guinea pig,1.0\n",
        json.dumps(PETS),
        '{"2": "café", "0": "cat", "1": "guinea pig"}',
        '{"café": 2, "cat": 0, "guinea pig": 1}',
        json.dumps({"model_type": "vit", "id2label": dict(enumerate(PETS))}),
        json.dumps({"labels": PETS}),
    ],
)
def test_label_files_in_common_forms(tmp_path, content):
    path = tmp_path / "labels.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert list(as_labels(path)) == PETS


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("1 euro\n2 euro\n", ["1 euro", "2 euro"]),
        ("0 stars\n1 star\n2 stars\n", ["0 stars", "1 star", "2 stars"]),
        ("3\n1\n2\n", ["3", "1", "2"]),
        ('{"10": 1, "1": 0, "2": 2}', ["1", "10", "2"]),
        ("label,index\n1,0\n0,1\n5,2\n", ["1", "0", "5"]),
        ("[blank]\nmole, benign\n", ["[blank]", "mole, benign"]),
        ('{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}', ["tench", "goldfish"]),
    ],
)
def test_names_that_look_like_syntax_are_kept(tmp_path, content, names):
    (tmp_path / "labels").write_text(content)
    assert list(as_labels(tmp_path / "labels")) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "no labels"),
        (b"[]", "no labels"),
        (b"PK\x03\x04\x14\0\0\0", "not text"),
        (b'["cat", "dog"', "JSON"),
        (b'["cat", null]', "None is not a class name"),
        (b'["cat", ""]', "Label 1"),
        (b'{"1": "cat", "2": "dog"}', "from 0 to 1"),
        (b"1,cat\n2,dog\n", "from 0 to 1"),
        (b"index,name\n0,\n1,\n", "no names"),
        (b"1 cat\n2 dog\n", "from 0 to 1"),
        (b"cat 1\ndog 2\n", "from 0 to 1"),
        (b'{"0": "cat", "0": "dog"}', "twice"),
        (b"0,cat,small\n1,dog,large\n", "does not have 2 values"),
        (b"2,cat\n1,\n0,dog\n", "The row '1'"),
        (b"index,name\n", "no labels"),
    ],
)
def test_unclear_label_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(LabelError, match=rf"labels\.txt.*{message}"):
        as_labels(tmp_path / "labels.txt")
