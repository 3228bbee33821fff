"""Files of class names are read by their format and encoding, or refused."""

import csv
import io
import json

import pytest

from gradsight.models import LabelError
from gradsight.models.labels.files import as_labels, embedded_names
from gradsight.models.tables import MAX_LINE_LENGTH, Table, TableError, TooLongError, decode

NAMES = ["no", "guinea pig", "train"]


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return list(as_labels(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "train: ../images\nnc: 3\nnames: [no, 'guinea pig', train]\n"),
        ("data.YML", "path: pets\nnames:\n  2: train # Last.\n  0: no\n  1: guinea pig\n"),
        ("names.yaml", "---\n- no\n- guinea pig\n- train\n"),
        ("names.yaml", "train: 2\nno: 0\nguinea pig: 1\n"),
        ("names.txt", "names:\n- no\n- guinea pig\n- train\n"),
        ("names.txt", "no: 0\nguinea pig: 1\ntrain: 2\n"),
        ("labelmap.txt", "# label:color_rgb\nno:0,0,0::\nguinea pig:128,0,0::\ntrain:::\n"),
        ("class_dict.csv", "name,r,g,b\nno,2,0,0\nguinea pig,1,9,9\ntrain,0,64,3\n"),
        ("names.csv", "Name;Red;Green;Blue\nno;2;0;0\nguinea pig;1;9;9\ntrain;0;64;3\n"),
        ("names.csv", "color,class\n#000000,no\n#ff0000,guinea pig\n#00ff00,train\n"),
        ("names.csv", 'id,label,rgb\n2,train,"0,0,9"\n0,no,"0,0,0"\n1,guinea pig,"9,0,0"\n'),
        ("names.csv", "name,description\nno,nothing\nguinea pig,a pet\ntrain,on rails\n"),
    ],
)
def test_a_file_is_read_by_its_format(read, name, text):
    assert read(name, text) == NAMES


@pytest.mark.parametrize(
    "text", ["red\ngreen\nblue\n", "red,green,blue", "index,color\n0,red\n1,green\n2,blue\n"]
)
def test_colours_may_be_the_classes(read, text):
    assert read("names.txt", text) == ["red", "green", "blue"]


def test_punctuation_may_be_the_classes(read):
    names = ["<unk>", "{", "}", "</s>", "-", "a:b"]
    assert read("characters.txt", "\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("data.yaml", "train: images\nval: others\n", "does not list classes"),
        ("data.yaml", "names: [cat, dog\n", "does not list classes"),
        ("data.yaml", "nc: 3\nnames: [cat, dog]\n", "2 names, but nc is 3"),
        ("data.txt", "path: pets\nnames:\n  0: cat\n  1: dog\n", "setting or code"),
        ("data.txt", "train: images\nnames: ['cat', 'dog']\n", "setting or code"),
        ("obj.data", "classes = 2\nnames = data/obj.names\n", "setting or code"),
        ("map.pbtxt", "item {\n id: 1\n name: 'cat'\n}\n", "setting or code"),
        ("names.py", "PETS = [\n'cat',\n'dog']\n", "setting or code"),
        ("names.txt", "{0: 'cat',\n 1: 'dog'}\n", "setting or code"),
        ("names.xml", "<labels>\n<name>cat</name>\n</labels>\n", "setting or code"),
        ("colors.txt", "64 128 64\tcat\n192 0 128\tdog\n", "holds a colour"),
        ("colors.txt", "0 cat 0 0 0\n1 dog 255 0 0\n", "holds a colour"),
        ("colors.txt", "cat #000000\ndog #FF0000\n", "holds a colour"),
        ("colors.csv", "0,#000000\n1,#FF0000\n", "holds a colour"),
        ("colors.csv", "cat,1,0,0\ndog,0,9,9\n", "does not have 2 values"),
        ("names.csv", "index\n0\n1\n", "no names"),
        ("names.csv", "2,0\n0,1\n1,2\n", "Either column"),
        ("names.csv", "class,name\npet,cat\nwild,fox\n", "could be under"),
    ],
)
def test_what_is_no_list_of_names_is_refused(read, name, text, reason):
    with pytest.raises(LabelError, match=reason):
        read(name, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "names", [["kočka", "tűz"], ["кошка", "пёс"], ["kuş", "ağaç"], ["猫", "犬"]]
)
def test_unicode_is_read_in_any_language(read, names, encoding):
    assert read("names.txt", "\r\n".join(names), encoding) == names


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("cp1252", ["Bär", "Käfer", "café"]),
        ("cp1253", ["γάτα", "σκύλος"]),
        ("cp1256", ["قطة", "كلب"]),
    ],
)
def test_a_code_page_that_stands_apart_is_read(read, encoding, names):
    assert read("names.txt", "\r\n".join(names), encoding) == names


@pytest.mark.parametrize(
    "name",
    ["café", "naïve", "£ price", "à la", "Äpfel", "it\u2019s", "bœuf", "leão", "Škoda", "5°C"],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_western_text_is_taken_for_no_other_script(name, rows):
    text = "file;label\r\n" + f"1.jpg;{name}\r\n" * rows
    assert decode(text.encode("cp1252")) == text


def test_a_one_hot_table_of_21_000_classes_is_read_whole():
    rows = [["file", *(f"kind {n:05d}" for n in range(21_000))], ["a.jpg", *"0" * 20_999, "1"]]
    csv.writer(text := io.StringIO()).writerows(rows)
    assert [row.cells for row in Table.of_text(text.getvalue(), bool).rows] == rows
    records = json.loads(json.dumps([dict(zip(*rows, strict=True))]))
    assert [row.cells for row in Table.of_json(records, ("file", "label"), bool).rows] == rows


def test_what_is_too_long_is_refused_with_its_limit():
    with pytest.raises(TooLongError, match="5,000,000 characters"):
        Table.of_text("a," * MAX_LINE_LENGTH, bool)
    with pytest.raises(TableError, match="a cell has more than"):
        Table.of_text("a" * 200_000, bool)


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ({"meta": {"dataset_meta": {"classes": tuple(NAMES)}}}, NAMES),
        ({"meta": {"CLASSES": NAMES}}, NAMES),
        ({"hyper_parameters": {"class_names": NAMES}}, NAMES),
        ({"idx2label": dict(enumerate(NAMES))}, NAMES),
        ({"hyper_parameters": {"classes": [3, 5]}}, None),
        ({"hyper_parameters": {"classes": 3}, "labels": NAMES}, None),
    ],
)
def test_a_checkpoints_own_names_are_found_among_its_settings(saved, names):
    assert embedded_names(saved) == names


def test_a_heading_tells_the_indices_from_names_that_are_numbers(read):
    assert read("names.csv", "folder,index\n2,0\n0,1\n1,2\n") == ["2", "0", "1"]
