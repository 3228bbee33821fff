"""Boxes and masks, each by its format's own rules."""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from gradsight.app.datasets import Annotations, Mask
from gradsight.app.errors import TooLargeError, UserError
from support.datasets import annotated, as_png, every_box_format, voc

SIZE = (500, 400)
BOX = (10, 20, 110, 70)
ONE = ["a1.jpg"]


def boxes_of(item, size=SIZE):
    return list(item.boxes_on(size))


def coco_file(*annotations, size=SIZE):
    image = {"id": 7, "file_name": "a1.jpg", "width": size[0], "height": size[1]}
    return json.dumps(
        {
            "images": [image],
            "annotations": [{"image_id": 7, "category_id": 1} | each for each in annotations],
            "categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}],
        }
    )


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


FORMATS = every_box_format({"a1.jpg": BOX, "b2.jpg": (0, 7, 333, 400)}, SIZE)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("pack", [dict, zipped])
def test_every_format_gives_the_same_boxes(kind, pack):
    found = annotated(["set/b2.jpg", "set/a1.jpg"], boxes=pack(FORMATS[kind]))
    assert [boxes_of(item) for item in found.items] == [[(0, 7, 333, 400)], [BOX]]
    assert found.warnings == ""
    assert "2 of 2" in found.notes.replace("its ", "")


@pytest.mark.parametrize(
    "text",
    [
        "image,left (%),top (%),width (%),height (%)\na1.jpg,2,5,20,12.5",
        "image;xmin;ymin;xmax;ymax\na1.jpg;2 %;5%;22%;17,5%",
        "image,x_min_pct,y_min_pct,x_max_pct,y_max_pct\na1.jpg,2,5,22,17.5",
        "ImageID,XMin,XMax,YMin,YMax\na1,0.02,0.22,0.05,0.175",
        "image,x_center,y_center,width,height\na1,0.12,0.1125,0.2,0.125",
        "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2\na1.jpg;500;400;10;20;110;70",
        "image,cx,cy,w,h\na1,60,45,100,50",
        "Image Index,Finding Label,Bbox [x,y,w,h],,,\na1.jpg,cat,10,20,100,50,,,",
        "file,bbox_x,bbox_y,bbox_width,bbox_height,width,height\na1,10,20,100,50,500,400",
        'file,bbox_xyxy\na1,"(10, 20, 110, 70)"\na1,[]',
        'file,"bbox (x, y, w, h)"\na1,10 20 100 50',
        '[{"image": "a1", "xmin": 10, "ymin": 20, "xmax": 110, "ymax": 70}]',
    ],
)
def test_tables_in_any_units(text):
    proposed = annotated(ONE, boxes=text)
    assert boxes_of(proposed.items[0]) == [BOX]
    assert annotated(ONE, boxes=text, columns=proposed.columns).items == proposed.items


def test_four_numbers_in_a_cell_are_read_in_the_one_way_that_fits():
    text = 'image_id,width,height,bbox,source\na1,1024,1024,"[834.0, 222.0, 56.0, 36.0]",x'
    found = annotated(ONE, boxes=text)
    assert boxes_of(found.items[0], (1024, 1024)) == [(834, 222, 890, 258)]
    assert "xywh=bbox" in found.notes
    text = "file,width,height,bbox\na1,500,400,300 20 400 70"
    assert boxes_of(annotated(ONE, boxes=text).items[0]) == [(300, 20, 400, 70)]


@pytest.mark.parametrize(
    ("text", "message", "columns"),
    [
        ("file,bbox\na1,10 20 100 50", "xyxy=bbox or xywh=bbox", "xywh=bbox"),
        ("file,bbox\na1,10 20 110 70", "xyxy=bbox or xywh=bbox", "xyxy=bbox"),
        (
            "file,x,y,w,h\na1,0.12,0.1125,0.2,0.125",
            "or centre and size",
            "center_x=x,center_y=y,width=w,height=h",
        ),
        ("file,left (%),top,right,bottom\na1,2,5,22,17.5", "in percent", "units=percent"),
        ("file,x1_norm,y1_norm,x2_norm,y2_norm\na1,2,5,22,17.5", "in percent", "units=percent"),
        (
            "file,x,y,width,height,original_width,original_height\na1,2,5,20,12.5,500,400",
            "in percent",
            "units=percent",
        ),
        (
            "file,x1,y1,x2,y2,x3,y3,x4,y4\na1,10,20,110,21,110,70,10,70",
            "which columns hold the box",
            "left=x1,top=y1,right=x3,bottom=y3",
        ),
        ("a1.jpg,10,20,110,70", "give it a header", "left=2,top=3,right=4,bottom=5"),
        ("f,g,x1,y1,x2,y2\na1,b2,10,20,110,70", "box_image=f or box_image=g", "box_image=f"),
    ],
)
def test_two_readings_are_refused_until_the_columns_are_named(text, message, columns):
    with pytest.raises(UserError, match=message):
        annotated([*ONE, "b2.jpg"], boxes=text)
    assert boxes_of(annotated([*ONE, "b2.jpg"], boxes=text, columns=columns).items[0]) == [BOX]


CAT_AND_DOG = {
    "coco": coco_file({"bbox": [10, 20, 100, 50]}, {"bbox": [0, 0, 5, 5], "category_id": 0}),
    "voc": voc("a1.jpg", SIZE, [("cat", BOX), ("dog", (0, 0, 5, 5))]),
    "yolo": {
        "labels/a1.txt": "1 0.12 0.1125 0.2 0.125\n0 .5 .5 .1 .1",
        "data.yaml": "nc: 2\nnames: [dog, cat]",
    },
    "yolo with the model's indices": "0 0.12 0.1125 0.2 0.125 0.9\n1 .5 .5 .1 .1 0.8",
    "table": "file,name,xmin,ymin,xmax,ymax\na1,cat,10,20,110,70\na1,dog,0,0,5,5",
}


@pytest.mark.parametrize("kind", CAT_AND_DOG)
def test_a_format_s_own_class_numbers_are_not_the_model_s(kind):
    found = annotated(ONE, labels="a1.jpg,cat", boxes=CAT_AND_DOG[kind])
    assert boxes_of(found.items[0]) == [BOX]
    assert "another class" in found.warnings


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_given_as_labels_objects_label_their_image(kind):
    (item,) = annotated(ONE, labels=CAT_AND_DOG[kind]).items
    assert item.truth == 0
    assert item.other_truths == (1,)
    assert item.boxes == ()


def test_unnamed_yolo_classes_label_nothing_and_filter_nothing():
    lines = "0 .5 .5 .2 .2\n1 .2 .2 .1 .1"
    found = annotated(ONE, labels="a1.jpg,bird", boxes=lines)
    assert len(found.items[0].boxes) == 2
    assert "Every box is used" in found.warnings
    with pytest.raises(UserError, match="cannot label its image"):
        annotated(ONE, labels=lines)


def test_voc_files_go_by_their_own_names_and_leave_out_parts():
    head = "<part><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    text = voc("b2.jpg", (0, 0), [("cat", BOX)]).replace("<bndbox>", head + "<bndbox>")
    first, second = annotated([*ONE, "b2.jpg"], boxes={"a1.xml": text}).items
    assert boxes_of(first) == [BOX]
    assert second.boxes == ()
    assert annotated([*ONE, "b2.jpg"], boxes={"voc.xml": text}).items[1].boxes == first.boxes


def test_a_split_keeps_its_own_files():
    files = {"labels/train/1.txt": "0 .5 .5 1 1", "labels/val/1.txt": "0 .12 .1125 .2 .125"}
    assert boxes_of(annotated(["images/val/1.jpg"], boxes=files).items[0]) == [BOX]
    with pytest.raises(UserError, match="no clear image"):
        annotated(["val/1.jpg", "val/2.jpg"], boxes={"train/1.txt": "0 .5 .5 1 1"})


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_comes_back_from_pycocotools_as_it_went_in(seed):
    rng = np.random.default_rng(seed)
    pixels = (rng.random((9, 13)) < rng.random()).repeat(rng.integers(1, 50), 0).repeat(3, 1)
    runs = coco.encode(np.asfortranarray(pixels, np.uint8))
    outline = {"size": runs["size"], "counts": runs["counts"].decode()}
    (item,) = annotated(
        ONE, boxes=coco_file({"segmentation": outline}, size=pixels.shape[::-1])
    ).items
    assert np.array_equal(item.mask.pixels(), pixels)


def test_outlines_are_joined_and_a_plain_box_counts_whole():
    text = coco_file(
        {"bbox": [0, 0, 1, 2], "segmentation": {"size": [4, 6], "counts": [0, 2, 22]}},
        {"bbox": [2, 0, 2, 1], "segmentation": [[2, 0, 4, 0, 4, 1, 2, 1]]},
        {"bbox": [4, 2, 2, 2], "segmentation": []},
        size=(6, 4),
    )
    expected = [[1, 0, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1]]
    (item,) = annotated(ONE, boxes=text).items
    assert item.mask.pixels().tolist() == expected
    assert annotated(ONE, boxes=text, columns="xywh=bbox").items[0].mask is None
    again = Annotations.of_items([item]).as_fields()
    assert annotated(ONE, **again).items == [item]


def test_a_yolo_polygon_is_a_mask_and_keypoints_are_not():
    (item,) = annotated(ONE, boxes="0 0 0 1 0 0 1").items
    assert item.mask.pixels().mean() == pytest.approx(0.5, abs=0.002)
    assert item.mask.pixels()[[100, 900], [100, 900]].tolist() == [True, False]
    pose = {"a1.txt": "0 .12 .1125 .2 .125 .1 .1 2", "data.yaml": "kpt_shape: [1, 3]\nnames: [no]"}
    (item,) = annotated(ONE, boxes=pose).items
    assert boxes_of(item) == [BOX]
    assert item.mask is None


def masks_of(pixels):
    yield Image.fromarray(pixels)
    for level in np.uint8(1), np.uint8(255), np.uint16(256):
        yield Image.fromarray(pixels * level)
    yield Image.fromarray(pixels[..., None] * np.uint8([0, 0, 128]))
    yield Image.fromarray(
        np.where(pixels[..., None], np.uint8([0, 0, 0, 255]), np.uint8([9, 9, 9, 0]))
    )
    indices = pixels * np.uint8(15)
    indices[0] = 255
    yield Image.fromarray(indices.copy())
    in_voc_colours = Image.fromarray(indices)
    in_voc_colours.putpalette([0, 0, 0, *[192, 128, 128] * 254, 224, 224, 192])
    yield in_voc_colours
    white_first = Image.fromarray(np.uint8(~pixels))
    white_first.putpalette([255, 255, 255, 0, 0, 0])
    yield white_first
    soft = pixels * np.uint8(255)
    soft[0] = np.arange(pixels.shape[1])
    yield Image.fromarray(soft)


def test_255_is_void_only_beside_class_numbers_and_a_warning_says_so():
    levels = np.zeros((20, 30), np.uint8)
    levels[:10], levels[19, 0] = 255, 1
    found = annotated(ONE, boxes=as_png(Image.fromarray(levels)))
    assert found.items[0].mask.pixels()[:10].all()
    assert "void" not in found.warnings
    levels[15:] = 7
    found = annotated(ONE, boxes=as_png(Image.fromarray(levels)))
    assert np.array_equal(found.items[0].mask.pixels(), levels == 7)
    assert "255 was taken for void" in found.warnings


def test_png_masks_as_tools_save_them():
    pixels = np.zeros((20, 30), bool)
    pixels[5:15, 8:20] = np.tri(10, 12)
    for image in masks_of(pixels):
        (item,) = annotated(ONE, boxes=as_png(image)).items
        assert np.array_equal(item.mask.pixels(), pixels), image.mode


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
NOISE = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e9;</annotation>', "entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "a1.txt">]><annotation>&e;</annotation>', "entities"),
        ("<annotation><object>", "not valid XML"),
        ("<annotations/>", "export it as Pascal VOC"),
        (voc("a1.jpg", SIZE, [("cat", (1, 1, "inf", 5))]), "xmax is 'inf'"),
        (voc("z.jpg", SIZE, [("cat", BOX)]), r"'z\.jpg' is not in the batch"),
        ("0 50 50 20 20", "Line 1 .*fractions of the image"),
        ("0 .5 .5 .2 .2\n0 .5 nan .2 .2", "Line 2 "),
        ({"a1.txt": "2 .5 .5 .2 .2", "classes.txt": "cat\ndog"}, "no class 2"),
        (coco_file({"bbox": [1, 2, 3]}), "annotation 1 .*bbox"),
        (coco_file({"bbox": [1, 2, -3, 4]}), "annotation 1 .*is empty"),
        (coco_file({"segmentation": {"size": [4, 6], "counts": "01"}}), "do not add up"),
        (coco_file({"segmentation": {"size": [10**5] * 2, "counts": []}}), "120 megapixels"),
        (coco_file({"segmentation": [[0, 0, 1e9, 0, 0, 1e9]]}), "longer than the limit"),
        (coco_file({"segmentation": [[0, 0, 5, 0, 0, 5, 1]]}), "polygon"),
        ('{"images": [{"id": 1}], "annotations": []}', "not valid COCO: images.0.file_name"),
        (as_png(Image.fromarray(NOISE)), "looks like a photo"),
        (as_png(Image.fromarray(NOISE % 3 + 1)), "no black"),
        (as_png(Image.fromarray(NOISE))[:200], "damaged"),
        ({"a1.png": as_png(Image.fromarray(NOISE)), "boxes.csv": "a,b"}, "mask .*table"),
        (zipped({"[Content_Types].xml": "<Types/>"}), "workbook"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_breaks_its_format_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        annotated(ONE, boxes=content)


def test_files_past_a_limit_are_refused_before_they_are_parsed(tmp_path):
    with pytest.raises(TooLargeError, match="4 MB, the limit for XML"):
        annotated(ONE, boxes="<annotation>" + " " * 4_000_000)
    with (tmp_path / "boxes.json").open("wb") as sparse:
        sparse.truncate(256_000_001)
    with pytest.raises(TooLargeError, match="256 MB"):
        Annotations.at(None, tmp_path / "boxes.json")
    bomb = bytearray(zipped({"a1.txt": ""}))
    bomb[bomb.index(b"PK\x01\x02") + 27] = 0x7F  # The top byte of the size that it claims.
    with pytest.raises(TooLargeError, match="256,000,000 bytes"):
        annotated(ONE, boxes=bytes(bomb))
    with pytest.raises(UserError, match="120 megapixels"):
        Mask(10**5, 10**5, "0").pixels()


@pytest.mark.parametrize(
    ("annotation", "columns"),
    [
        ({"bbox": BOX, "bbox_mode": 0}, None),
        ({"bbox": BOX}, "xyxy=bbox"),
        ({"bbox": [60, 45, 100, 50]}, "cxcywh=bbox"),
        ({"bbox": [10, 20, 100, 50], "segmentation": {}}, None),
        ({"segmentation": [10, 20, 110, 20, 110, 70, 10, 70]}, None),
    ],
)
def test_coco_as_other_tools_write_it(annotation, columns):
    assert boxes_of(annotated(ONE, boxes=coco_file(annotation), columns=columns).items[0]) == [BOX]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (coco_file({"bbox": [0.1, 0.2, 0.3, 0.4]}), None),
        (coco_file({"bbox": [10, 20, 30, 40]}), "units=percent"),
        (voc("a1.jpg", SIZE, [("cat", (-0.9, -0.8, 0.5, 0.6))]), None),
    ],
)
def test_other_units_are_refused_in_a_format_that_has_pixels(text, columns):
    with pytest.raises(UserError, match="has pixels"):
        annotated(ONE, boxes=text, columns=columns)
