"""Which column holds the image and which the class. Labels on the wrong image are the worst."""

import csv
import io
import json
import random

import pytest

from gradsight.app.errors import UserError
from gradsight.models import labels as labels_module
from gradsight.models.labels import Labels
from support.datasets import ANIMALS, annotated

NUMBERED = ["0.png", "1.png", "2.png"]
NAMED = ["a1.jpg", "b2.jpg", "c3.jpg"]
CAT, DOG, BIRD, FISH, HORSE = range(5)


@pytest.mark.parametrize(
    "text",
    [
        ",id_code,label\n0,2,cat\n1,0,dog\n2,1,bird",
        "Unnamed: 0,id,label\n0,2,cat\n1,0,dog\n2,1,bird",
        ",Unnamed: 0,img_id,label\n0,1,2,cat\n1,2,0,dog\n2,0,1,bird",
        "index,image,target\n1,2,0\n2,0,1\n0,1,2",
        "id,image_id,label\n0,2,cat\n1,0,dog\n2,1,bird",
        "id,Image No.,label\n0,2,cat\n1,0,dog\n2,1,bird",
        '"","id","label"\n"1",2,"cat"\n"2",0,"dog"\n"3",1,"bird"',
        "fold,label,id\n0,0,2\n1,1,0\n2,2,1",
        "image_id,label\n002,0\n000,1\n001,2",
        "image_id,label\n2.0,0.0\n0.0,1.0\n1.0,2.0",
        "file,label\n002.png,cat\ntrain/00.PNG,dog\n01.png,bird",
        "Date,2\nimage,label\n2,cat\n0,dog\n1,bird",
        "image,0,1,2\n2,1,0,0\n0,0,1,0\n1,0,0,1",
        ",id,cat,dog,bird\n0,2,1,0,0\n1,0,0,1,0\n2,1,0,0,1",
        "id,age,label\n\uff12,\uff11,cat\n\uff10,\uff12,dog\n\uff11,\uff10,bird",
        "cat,2\ndog,0\nbird,1",
        '{"id": {"0": 2, "1": 0, "2": 1}, "label": {"0": "cat", "1": "dog", "2": "bird"}}',
        '{"0": {"id": 2, "label": 0}, "1": {"id": 0, "label": 1}, "2": {"id": 1, "label": 2}}',
    ],
)
def test_numbered_images_get_their_own_labels(text):
    found = annotated(NUMBERED, labels=text)
    assert found.truths == [DOG, BIRD, CAT]
    assert not found.warnings
    assert "3 of 3 rows matched" in found.notes


def test_numbers_under_another_kind_of_id_are_used_with_a_warning():
    found = annotated(NUMBERED, labels=",sample_id,label\n0,2,cat\n1,0,dog\n2,1,bird")
    assert found.truths == [DOG, BIRD, CAT]
    assert "the numbers in 'sample_id' were taken" in found.warnings


def test_an_image_index_that_counts_the_rows_does_not_beat_an_id():
    with pytest.raises(UserError, match=r"'image_index'.*'id'"):
        annotated(NUMBERED, labels="image_index,id,label\n0,2,dog\n1,0,bird\n2,1,cat")


def test_an_id_that_counts_the_rows_still_beats_numbers_that_repeat():
    text = "id,fold,label\n0,2,dog\n1,0,bird\n2,1,cat\n3,2,cat"
    assert annotated(NUMBERED, labels=text).truths == [DOG, BIRD, CAT]


def test_ids_without_padding_find_padded_names():
    found = annotated(["x/007.jpg", "x/070.jpg", "x/700.jpg"], labels="id,label\n70,0\n700,1\n7,2")
    assert found.truths == [BIRD, CAT, DOG]
    assert annotated(["1.jpg", "01.jpg"], labels="id,label\n01,cat\n1,dog").truths == [DOG, CAT]
    with pytest.raises(UserError, match=r"could be '01\.jpg', '001\.jpg'"):
        annotated(["01.jpg", "001.jpg"], labels="id,label\n1,cat")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\ntrain_0,2\ntrain_1,0\ntrain_2,1", "'train_0' is not in the batch"),
        ("train_0,2\ntrain_1,0\ntrain_2,1", "train_0"),
        (",id,label\n0,train_2,cat\n1,train_0,dog", "'train_2' is not in the batch"),
        (",Bild,label\n1,train_2,cat\n0,train_0,dog", "'train_2' is not in the batch"),
        (",id,label\n0,70,cat\n1,80,dog", "'70' is not in the batch"),
        (",Bild,label\n0,70,cat\n1,80,dog", "'70' is not in the batch"),
        ("id,file,label\n0,x.jpg,cat\n1,y.jpg,dog", r"'x\.jpg' is not in the batch.*image=id"),
        ("id,cat,dog\nx,1,0\ny,0,1", "'x' is not in the batch"),
        ("a,b,label\n0,2,cat\n1,0,dog\n2,1,bird", "both 'a' and 'b'.*image=a or image=b"),
        ("id,frame,label\n0,2,cat\n1,0,dog\n2,1,bird", "image=id or image=frame"),
        (",a,label\n0,2,cat\n1,0,dog\n2,1,bird", "both column 1 and 'a'"),
        ("image,file,label\n0,2,cat\n1,0,dog\n2,1,bird", "both 'image' and 'file'"),
        ("0,2\n1,0\n2,1", "both column 1 and column 2.*image=1 or image=2"),
        ("file,anna,ben\n0.png,cat,dog", "label=anna or label=ben"),
        ("file,target,animal\n0.png,1,cat", "label=target or label=animal"),
        ("file,animal,cat,dog\n0.png,cat,1,0", "label=animal or label=cat"),
        ("file,cat\n0.png,3\n1.png,2", "which column holds the class"),
        ("file,age,prediction\n0.png,3,cat", "which column holds the class"),
        (",file\n1,0.png\n0,1.png", "which column holds the class"),
        ("file,cat,dog\n0.png,0,1\n1.png,1,0\n2.png,1?,0", "Line 4 .*'cat' is '1\\?'"),
        ("file,label\n0.png,cat zebra", "no class 'cat zebra'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        annotated(NUMBERED, labels=text)


@pytest.mark.parametrize(
    ("columns", "truths"),
    [
        ("image=a,label=anna", [CAT, DOG, BIRD]),
        ("image = B, label = 3", [DOG, BIRD, CAT]),
        ({"image": 2, "label": "ben, jr"}, [FISH, FISH, HORSE]),
        ('{"image": "a", "label": "ben, jr"}', [HORSE, FISH, FISH]),
    ],
)
def test_naming_the_columns_settles_it(columns, truths):
    text = 'a,b,anna,"ben, jr"\n0,2,cat,horse\n1,0,dog,fish\n2,1,bird,fish'
    found = annotated(NUMBERED, labels=text, columns=columns)
    assert found.truths == truths
    assert not found.warnings


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("image=z", "no column 'z'; it has 'a', 'b'"),
        ("picture=a", "The roles are image, label"),
        ("a", "cannot use 'a'"),
        ("image=a,label=a", "both the image and the label"),
        ("{", "cannot use '{'"),
    ],
)
def test_columns_that_make_no_sense_are_refused(columns, message):
    with pytest.raises(UserError, match=message):
        annotated(NUMBERED, labels="a,b\n0,cat", columns=columns)


@pytest.mark.parametrize(
    "text",
    [
        "lesion_id,image_id,dx,dx_type,age\nH1,a1,cat,histo,80\nH2,b2,dog,histo,3\nH3,c3,bird,h,4",
        "image_id,cat,dog,bird,fish,horse\na1,1,0,0,0,0\nb2,0,1,0,0,0\nc3,0,0,1,0,0",
        "Bird;is_val;Dog;Cat;file\n0.0;1;0.0;1.0;a1\n0.0;0;1.0;0.0;b2\n1.0;1;0.0;0.0;c3",
        "file,label_bird,label_cat,label_dog\na1,False,True,False\nb2,False,False,True\nc3,True,,",
        "file,animal_bird,animal_cat,animal_dog\na1,0,1,0\nb2,0,0,1\nc3,1,0,0",
        "file,cat,dog,bird\na1,x\nb2,,x\nc3,,,x",
        "file,label\na1,[1 0 0 0 0]\nb2,[0 1 0 0 0]\nc3,[0 0 1 0 0]",
        "file,prediction,tags\na1,dog,cat\nb2,dog,dog\nc3,dog,bird",
        '{"a1.jpg": "cat", "b2.jpg": "dog", "c3.jpg": "bird"}',
        '{"a1": 0, "b2": ["dog"], "c3": 2}',
        '{"cat": ["a1.jpg"], "dog": ["b2.jpg"], "bird": ["c3.jpg"]}',
        '[["a1", "cat"], ["b2", "dog"], ["c3", "bird"]]',
        '{"file": ["a1", "b2", "c3"], "label": [0, 1, 2]}',
        '{"a1": {"label": 0}, "b2": {"label": 1}, "c3": {"label": 2}}',
        '{"data": [{"id": "a1", "class": 0}, {"id": "b2", "class": 1}, {"id": "c3", "class": 2}]}',
        '{"file_name": "a1", "label": 0}\n{"file_name": "b2", "label": 1}\n'
        '{"file_name": "c3", "label": 2}',
    ],
)
def test_labels_in_every_usual_shape(text):
    found = annotated(NAMED, labels=text)
    assert found.truths == [CAT, DOG, BIRD]
    assert not found.warnings


@pytest.mark.parametrize(
    "cell", ["dog cat", "dog|cat", "dog; cat", "dog, cat", "1 0", "['dog', 'cat']", '["dog","cat"]']
)
def test_several_labels_to_a_cell(cell):
    csv.writer(text := io.StringIO()).writerows(
        [("image_name", "tags"), ("a1", cell), ("b2", "dog"), ("c3", "No Finding")]
    )
    found = annotated(NAMED, labels=text.getvalue())
    assert [(i.truth, i.other_truths) for i in found.items] == [
        (DOG, (CAT,)),
        (DOG, ()),
        (None, ()),
    ]
    assert "several labels: 'a1.jpg'" in found.warnings
    assert [found.items[0].truth_for(predicted) for predicted in (CAT, BIRD)] == [CAT, DOG]


def test_a_row_of_totals_hides_no_one_hot_column():
    text = "file,cat,dog\na1,1,0\nb2,0,1\nc3,1e0,0\nTotal,2,1"
    assert annotated(NAMED, labels=text).truths == [CAT, DOG, CAT]


def test_a_class_as_the_only_heading_says_yes_or_no():
    text = "image_id,cat\n0.png,1\n1.png,0\n2.png,1"
    assert annotated(NUMBERED, labels=text).truths == [CAT, None, CAT]
    assert annotated(NUMBERED, labels=text, classes=Labels(["cat", "dog"])).truths == [0, 1, 0]


@pytest.mark.parametrize(
    "text", ["file,age\n0.png,1", "Datei;Klasse\n0.png;dog", ",0,1\n0,0.png,dog"]
)
def test_an_unknown_heading_is_named_in_a_warning(text):
    found = annotated(NUMBERED[:1], labels=text)
    assert found.truths == [DOG]
    assert "was taken for the class" in found.warnings


def test_the_note_names_the_columns_and_counts_the_rows():
    found = annotated(NAMED, labels="n,Photo,Breed\n1,a1,cat\n2,gone,dog\n3,c3,dog")
    assert "(columns image=Photo,label=Breed): 2 of 3 rows matched" in found.notes


def test_a_small_batch_is_found_deep_in_a_large_table():
    rows = "".join(f"{n};{n + 5000};{ANIMALS[n % 5]}\n" for n in range(1000))
    assert annotated(["5901.png", "5999.png"], labels=f";id;Tier\n{rows}").truths == [DOG, HORSE]


def test_names_that_a_large_model_lacks_cost_no_search_for_similar_ones(monkeypatch):
    monkeypatch.setattr(labels_module, "get_close_matches", None)
    rows = "".join(f"{n}.png,{n},kind {n}\n" for n in range(100))
    classes = Labels(f"species {n}" for n in range(21_000))
    names = [f"folder {n}/{n}.png" for n in range(100)]
    found = annotated(names, labels=f"file,class_index,label\n{rows}", classes=classes)
    assert found.truths == list(range(100))


def written_at_random(rng):
    """A batch, its true labels, and one of the many tables that say so."""
    classes = Labels(["cat", "dog", "café", "guinea pig", "tench, Tinca tinca"])
    count = rng.choice([2, 3, 5, 12, 40])
    first = rng.choice([0, 0, 1, 1000])
    form = rng.choice(["{}", "{}", "{:04d}", "img_{}", "é {}"])
    stems = [form.format(first + n) for n in range(count)]
    truths = [rng.randrange(5) for _ in stems]
    spelled = rng.choice(["{}", "{}", "{}.png", "photos/{}.png"])
    ids = [spelled.format(s.lstrip("0") or "0" if spelled == "{}" else s) for s in stems]
    columns = {rng.choice(["id", "image_id", "file", "id_code", "Image Name", "Bild"]): ids}
    if rng.random() < 0.25:
        columns |= {name: [int(t == n) for t in truths] for n, name in enumerate(classes)}
    else:
        as_name = rng.random() < 0.5
        heading = rng.choice(["label", "Class", "target", "dx", *["Tier"] * as_name])
        columns[heading] = [classes[truth] if as_name else truth for truth in truths]
    extras = {
        "age": [rng.randrange(count) for _ in stems],
        "rank": rng.sample(range(count), count),
        "fold": [rng.randrange(3) for _ in stems],
        "patient_id": rng.sample(range(count), count),
        "prediction": [rng.choice(classes) for _ in stems],
        "notes": [rng.choice(["", "ok; fine", 'a "b", c', "née"]) for _ in stems],
    }
    columns |= dict(rng.sample(sorted(extras.items()), rng.randrange(4)))
    header = rng.sample(sorted(columns), len(columns))
    rows = [[columns[heading][n] for heading in header] for n in rng.sample(range(count), count)]
    if rng.random() < 0.6:
        numbers = rng.choice([range(count), range(1, count + 1), rng.sample(range(count), count)])
        header = [rng.choice(["", "", "Unnamed: 0", "index", "#"]), *header]
        rows = [[number, *row] for number, row in zip(numbers, rows, strict=True)]
    if rng.random() < 0.1:
        data = json.dumps([dict(zip(header, row, strict=True)) for row in rows]).encode()
    else:
        dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
        csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
        data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return [f"{stem}.png" for stem in stems], classes, truths, data


def test_however_a_table_is_written_it_gives_the_same_labels_or_a_refusal():
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        names, classes, truths, data = written_at_random(rng)
        try:
            proposed = annotated(names, labels=data, classes=classes)
        except UserError:
            refused += 1
            continue
        assert proposed.truths == truths, data
        pasted = annotated(names, labels=data, classes=classes, columns=proposed.columns)
        assert pasted.truths == truths, data
    assert refused < 100


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na1,1\nb2,2\nelsewhere,5",
        "file,labels\na1,1 2\nelsewhere,4 5",
        "file,1,2,3,4,5\na1,1,0,0,0,0\nb2,0,1,0,0,0",
        "file,class_1,class_2,class_3,class_4,class_5\na1,1,0,0,0,0\nb2,0,1,0,0,0",
    ],
)
def test_classes_that_count_from_one_are_refused_whichever_rows_match(text):
    with pytest.raises(UserError, match="seems to count from 1"):
        annotated(NAMED, labels=text)


def test_numbered_one_hot_columns_with_no_zero_are_doubted():
    found = annotated(NAMED, labels="file,class_1,class_2\na1,1,0\nb2,0,1\nc3,0,1")
    assert found.truths == [DOG, BIRD, BIRD]
    assert "'class_1' was read as class 1, 'dog'" in found.warnings


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ('file,labels\na1,"2,0"\nb2,4', (BIRD, CAT)),
        ("file;labels\na1;2,0\nb2;1,3", (BIRD, CAT)),
        ("file;label\na1;2,0\nb2;1,0", (BIRD,)),
        ('file,label\na1,"2,0"\nb2,"1,0"', (BIRD,)),
        ("file,label\na1,[0. 0. 1. 0. 0.]", (BIRD,)),
        ("file;label\na1;('bird',)", (BIRD,)),
    ],
)
def test_a_list_of_indices_is_told_from_a_decimal_number(text, classes):
    item = annotated(NAMED, labels=text).items[0]
    assert (item.truth, *item.other_truths) == classes


def test_json_lines_with_a_single_line():
    assert annotated(NAMED[:1], labels='{"file_name": "a1.jpg", "label": "dog"}\n').truths == [DOG]


@pytest.mark.parametrize(
    "text",
    [
        "my pets/a 1.jpg 1\nb.jpg 0",
        "b.jpg cat\nmy pets/a 1.jpg guinea pig",
        'image label\n"a 1.jpg" guinea pig\nb.jpg cat',
        '1 "data/my pets/a 1.jpg"\n0 data/b.jpg',
    ],
)
def test_spaces_within_the_names_of_a_list_that_spaces_delimit(text):
    classes = Labels(["cat", "guinea pig"])
    assert annotated(["my pets/a 1.jpg", "b.jpg"], labels=text, classes=classes).truths == [1, 0]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("file,label,class_index\na1,dog,1", "image=file,label=class_index+label"),
        ("file,target,animal\na1,1,dog", "image=file,label=target+animal"),
        ("Image Index,Finding Labels\na1,dog", "image=Image Index,label=Finding Labels"),
        ('"a,b",c+d\na1,dog', "image=1,label=2"),
        (",0,1,2\na1,0,1,0", "image=#1,label=0"),
        ("a1 dog", "image=1,label=2"),
    ],
)
def test_the_proposed_column_map_can_be_pasted_back(text, columns):
    assert annotated(NAMED[:1], labels=text).columns == columns
    pasted = annotated(NAMED[:1], labels=text, columns=columns)
    assert pasted.truths == [DOG]
    assert pasted.columns == columns
