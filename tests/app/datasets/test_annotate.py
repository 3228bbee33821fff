import csv
import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.app.datasets import Annotations, annotate, list_folder
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import decode
from gradsight.explain.geometry import PixelBox
from gradsight.models.labels import Labels
from support import DATA, needs_data
from support.datasets import annotated

CLASSES = ["cat", "dog", "crane", "crane", "tench, Tinca tinca", "café au lait", "2"]
LABELS = Labels(CLASSES, [[f"n0{index}"] for index in range(len(CLASSES))])


def run(names, **files):
    found = annotated(names, classes=LABELS, **files)
    return found.items, found.warnings


def truths(labels, names=("a.jpg", "é b.jpg")):
    items, warnings = run(names, labels=labels)
    return [item.truth for item in items], warnings


def boxed(boxes, **files):
    (item,), warnings = run(["a.jpg"], boxes=boxes, **files)
    return item, warnings


class TestLabelFiles:
    @pytest.mark.parametrize(
        "text",
        [
            "file,label\na.jpg,dog\né b.jpg,cat\n",
            "a.jpg,1\né b.jpg,0",
            "dog,a.jpg\rcat,é b.jpg\r",
            "\ufeffFile Name;CLASS\r\nA.JPG;Dog\r\n;\r\n\r\né\xa0b.jpg;CAT;;\r\n",
            "My labels,,\nExported by,someone,\n\n,image,label\n0,a.jpg,dog\n1,é b.jpg,cat\n",
            "sep=;\nDatei;Class\na.jpg;dog\né b.jpg;cat\n",
            'path\tnotes\tclass_index\na.jpg\t"two\nlines"\t1.0\ne\u0301 b.jpg\t\t0.0\n',
            ' "file" , "label" \n "a.jpg" , "dog" \n é b.jpg , cat \n',
            "id,finding\na,n01\né b,index:0\n",
            "id,name,file,label\n1,Rex,a.jpg,dog\n2,Tom,é b.jpg,cat\n",
            "file,label,category\na.jpg,dog,pet\nfile,label,category\né b.jpg,cat,pet\n",
            "file|label\n./a.jpg|dog\nC:\\My set\\é b.jpg|cat\na.jpg|1\n",
            'a.jpg 1\n"é b.jpg" 0\n',
        ],
    )
    def test_as_people_save_them(self, text):
        assert truths(text) == ([1, 0], "")

    @pytest.mark.parametrize(
        "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    )
    def test_encodings(self, encoding):
        text = "a.jpg;tench, Tinca tinca\r\né b.jpg;café au lait\r\n"
        assert truths(text.encode(encoding)) == ([4, 5], "")

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(
        st.dictionaries(
            st.text("abé猫 ,;'\"-", max_size=6), st.sampled_from([0, 1, 4, 5]), min_size=1
        ),
        st.sampled_from(",;\t"),
        st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        st.booleans(),
    )
    def test_what_the_csv_module_writes_is_read_back(self, classes, delimiter, quoting, header):
        rows = [(f"x{stem}.png", CLASSES[index]) for stem, index in classes.items()]
        file = io.StringIO()
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("file", "label")] * header + rows)
        assert truths(file.getvalue(), [name for name, _ in rows]) == (list(classes.values()), "")

    def test_numbered_images_are_not_taken_for_classes(self):
        names = ["0.jpg", "1.jpg"]
        for text in "label,id\n1,0\n0,1", "1,0.jpg\n0,1.jpg":
            assert truths(text, names) == ([1, 0], "")

    def test_an_index_settles_an_ambiguous_name(self):
        text = "file,class_index,wnid,label\na.jpg,2,n02,crane\né b.jpg,3,n03,crane"
        assert truths(text) == ([2, 3], "")

    def test_an_index_beside_a_name_that_the_model_lacks_is_reported(self):
        found, warnings = truths("file,class_index,label\na.jpg,0,cat\né b.jpg,1,zebra")
        assert found == [0, 1]
        assert "does not confirm" in warnings
        assert "line 3" in warnings

    def test_stray_rows_and_unlabelled_images_are_reported(self):
        found, warnings = truths("gone.jpg,zebra\na.jpg,dog\né b.jpg,\n")
        assert found == [1, None]
        assert "line 1 ('gone.jpg')" in warnings
        assert "no label for 'é b.jpg'" in warnings

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("file,label\n\na.jpg,crane", "Line 3 .*'crane' names 2 classes"),
            ("a.jpg,zebra", "Line 1 .*no class 'zebra'"),
            ("a.jpg,2", "Line 1 .*index:2 or label:2"),
            ("file,class_index,label\na.jpg,1,cat", "Line 2 .*'1' is class 1 but 'cat' is class 0"),
            ("a.jpg,cat\na.jpg,dog", "Line 2 .*another class on line 1"),
            ("file,label\na.jpg,tench, Tinca tinca", "Line 2 .*3 cells"),
            ('file,label,note\na.jpg,cat,"oops\né b.jpg,dog,', "Line 2 .*quotation mark"),
            ("file,label\nz.jpg,cat", "Line 2 .*'z.jpg' is not in the batch.*'a.jpg'"),
            ("file,age,weight\na.jpg,1,0", "which column holds the class"),
            ("file,label,Label\na.jpg,cat,dog", "two columns"),
            ("file,label\n", "no rows"),
            ("a.jpg\nb.jpg", "no row that gives"),
            (" \n", "empty"),
            (b"PK\x03\x04\x14\0", "workbook"),
            pytest.param("a.jpg,cat\n" + "," * 5_000_001, "Line 2 .*5,000,000", id="long line"),
            pytest.param("a.jpg,cat" + "\n" * 3_000_000, "2,000,000 lines", id="many lines"),
        ],
    )
    def test_what_could_be_misread_is_refused(self, text, message):
        with pytest.raises(UserError, match=message):
            truths(text)

    def test_100_000_rows_match_even_with_names_that_the_model_lacks(self):
        names = [f"set/{n % 50}/{n}.jpg" for n in range(100_000)]
        rows = (f"{n}.jpg,{n % 2},name {n}\n" for n in range(100_000))
        found, warnings = truths("file,class_index,label\n" + "".join(rows), names)
        assert found == [0, 1] * 50_000
        assert len(warnings) < 300


class TestMatching:
    def test_equal_names_are_told_apart_by_their_folders(self):
        names = ["export/x/1.jpg", "export/y/1.jpg"]
        assert truths("y/1.jpg,cat\nx\\1.jpg,dog", names) == ([1, 0], "")

    def test_another_folders_row_is_not_borrowed(self):
        found, warnings = truths("y/1.jpg,cat\n2.jpg,dog", ["x/1.jpg", "x/2.jpg"])
        assert found == [None, 1]
        assert "'y/1.jpg'" in warnings

    def test_the_exact_name_wins(self):
        names = ["a.jpg", "A.jpg", "x/a.jpg"]
        assert truths("a.jpg,0\nA.jpg,1\nx/a.jpg,4", names) == ([0, 1, 4], "")
        assert truths("old/a.jpg,cat\na.jpg,dog", ["a.jpg"])[0] == [1]

    @pytest.mark.parametrize(
        ("text", "names", "message"),
        [
            ("1.jpg,cat", ["x/1.jpg", "y/1.jpg"], "could be 'x/1.jpg', 'y/1.jpg'"),
            ("a,cat", ["a.jpg", "a.png"], "could be 'a.jpg', 'a.png'"),
            ("1.jpg,cat", ["1.jpg", "1.jpg"], "could be"),
            ("x/1.jpg,cat\ny/1.jpg,dog", ["1.jpg"], "both fit"),
        ],
    )
    def test_an_ambiguous_name_is_refused(self, text, names, message):
        with pytest.raises(UserError, match=message):
            truths(text, names)


class TestClassFolders:
    @pytest.mark.parametrize(
        "layout",
        ["{}/a.jpg", "set/val/{}/a.jpg", "{}/images/a.jpg", "crane/{}/a.jpg", "dog/{}/0/a.jpg"],
    )
    def test_the_level_that_names_classes_is_found(self, layout):
        assert truths(None, [layout.format(name) for name in ("Dog", "n00")]) == ([1, 0], "")

    def test_a_folder_that_names_no_class_is_reported(self):
        found, warnings = truths(None, ["cat/a.jpg", "crane/a.jpg", "dog/a.jpg"])
        assert found == [0, None, 1]
        assert "'crane' names 2 classes" in warnings
        assert "no label for 'crane/a.jpg'" in warnings

    def test_a_chance_match_labels_nothing(self):
        found, warnings = truths(None, ["beach/a.jpg", "cat/a.jpg", "party/a.jpg"])
        assert found == [None] * 3
        assert "not used as labels" in warnings

    @pytest.mark.parametrize("names", [["0/a.jpg", "1/a.jpg"], ["cat/a.jpg", "cat/b.jpg"]])
    def test_numbers_and_a_lone_folder_are_used_and_reported(self, names):
        found, warnings = truths(None, names)
        assert found[0] == 0
        assert "read as labels" in warnings

    def test_a_plain_batch_has_no_labels_and_no_warning(self):
        assert truths(None, ["a.jpg", "holiday/b.jpg"]) == ([None, None], "")

    def test_a_label_file_takes_their_place(self):
        assert truths("a.jpg,dog", ["cat/a.jpg", "dog/b.jpg"])[0] == [1, None]


class TestBoxes:
    HEADER = "file,xmin,ymin,xmax,ymax\n"

    @pytest.mark.parametrize(
        "text",
        [
            "file,xmin,ymin,xmax,ymax\na.jpg,1.5,2,1030.5,40",
            "Image;X max (px);X min (px);Y max (px);Y min (px)\na.jpg;1.030,5;1,5;40;2",
            'filename,x1,y1,x2,y2\na.jpg,1.5,2e0,"1,030.5",40\na.jpg,,,,',
            "file,x0,y0,x1,y1\na.jpg,1.5,2,1\xa0030.5,40",
            "file,left,top,width,height\na.jpg,1.5,2,1029,38",
        ],
    )
    def test_layouts(self, text):
        item, warnings = boxed(text)
        assert item.boxes == (PixelBox(1.5, 2, 1030.5, 40),)
        assert item.drawn_on is None
        assert not warnings

    def test_x_and_y_are_a_stated_assumption(self):
        item, warnings = boxed("file,x,y,w,h,width,height\na.jpg,1,2,3,4,50,60")
        assert item.boxes == (PixelBox(1, 2, 4, 6),)
        assert item.drawn_on == (50, 60)
        assert "top left" in warnings

    def test_only_boxes_of_the_true_class_are_kept(self):
        text = "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,0,0,5,5\na.jpg,dog,5,5,9,9"
        item, warnings = boxed(text, labels="a.jpg,dog")
        assert item.boxes == (PixelBox(5, 5, 9, 9),)
        assert "line 2" in warnings
        assert len(boxed(text)[0].boxes) == 2
        item, warnings = boxed(text.replace("cat", "lesion"), labels="a.jpg,dog")
        assert len(item.boxes) == 2
        assert "'lesion'" in warnings

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (HEADER + "a.jpg,10,10,5,20", "Line 2 .*is empty"),
            (HEADER + "a.jpg,0,0,nan,20", "Line 2 .*'xmax' is 'nan'"),
            (HEADER + "a.jpg,0,0,20", "Line 2 .*'ymax' is ''"),
            (HEADER + 'a.jpg,0,0,"1,234",20', "Line 2 .*thousands or a fraction"),
            (HEADER + "a.jpg,1,5,2,5,30,40", "Line 2 .*7 cells"),
            ("a.jpg,1,2,30,40", "give it a header"),
            ("file,width,height,xmin,ymin,xmax\na.jpg,9,9,1,1,5", "give it a header"),
            ("file,width,height,x1,y1,x2,y2\na,9,9,1,1,5,5\na,8,9,1,1,5,5", "Line 3 .*8 x 9"),
        ],
    )
    def test_what_could_be_misread_is_refused(self, text, message):
        with pytest.raises(UserError, match=message):
            boxed(text)

    def test_boxes_follow_a_resized_image_but_not_a_turned_one(self):
        item, _ = boxed("file,width,height,xmin,ymin,xmax,ymax\na.jpg,400,300,-1,30,200,301")
        assert item.boxes_on((400, 300)) == (PixelBox(0, 30, 200, 300),)
        assert item.boxes_on((200, 150)) == (PixelBox(0, 15, 100, 150),)
        assert item.boxes_on((341, 256))[0].right == 170.5
        with pytest.raises(UserError, match="400 x 300 image, but upright it is 300 x 400"):
            item.boxes_on((300, 400))

    def test_a_box_that_leaves_its_image_is_refused(self):
        item, _ = boxed(self.HEADER + "a.jpg,10,10,120,50")
        with pytest.raises(UserError, match="leaves the 100 x 100 image"):
            item.boxes_on((100, 100))


@pytest.mark.parametrize("kind", ["labels", "boxes"])
def test_random_damage_gives_a_result_or_a_one_line_refusal(kind):
    rng = random.Random(0)
    seed = b"file,class_index,label,width,height,xmin,ymin,xmax,ymax\n"
    seed += b"a.jpg,1,dog,50,40,1,2,30,40\nx/b.jpg,0,cat,50,40,3,4,10,20\n"
    messages = []
    for _ in range(500):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 9)] = [rng.choice(b',;"\n\r\t 9e.-/\0\xff')]
        try:
            messages.append(run(["a.jpg", "x/b.jpg"], **{kind: bytes(data)})[1])
        except UserError as error:
            messages.append(str(error))
    assert any(message.startswith("Line") for message in messages)
    assert all(message.isprintable() for message in messages)


@needs_data
@pytest.mark.parametrize("name", ["photos", "photos-more", "boxes"])
def test_the_real_files_work_as_they_are(name):
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    synonyms = [text.split(", ") for text in info.label_descriptions(detailed=True)]
    aliases = ([wnid, *names] for wnid, names in zip(info.label_names(), synonyms, strict=True))
    imagenet = Labels([names[0] for names in synonyms], aliases)
    files = {path.stem: path.read_bytes() for path in (DATA / name).glob("*.csv")}
    items, remarks = annotate(list_folder(DATA / name), Annotations(), imagenet)

    rows = csv.DictReader(io.StringIO(files["labels"].decode()))
    assert {i.name: i.truth for i in items} == {r["file"]: int(r["class_index"]) for r in rows}
    assert all(remark.level == "note" for remark in remarks)
    sizes = [decode(item.file.read_bytes()).image.size for item in items]
    boxes = [box for item, size in zip(items, sizes, strict=True) for box in item.boxes_on(size)]
    assert len(boxes) == (39 if name == "boxes" else 0)
