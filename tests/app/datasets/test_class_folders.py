"""Class folders are read as torchvision reads them, or refused where that is not known."""

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from gradsight.app.datasets import Annotations, annotate, list_folder, without_masks
from gradsight.app.datasets.in_memory import spooled
from gradsight.app.errors import UserError
from gradsight.models.labels import Labels
from gradsight.models.labels.imagenet import imagenet_labels
from support.datasets import annotated, as_png, write_files

FROM_0, FROM_1 = [str(n) for n in range(12)], [str(n) for n in range(1, 4)]


def unnamed(count):
    return Labels(f"class {index}" for index in range(count))


def paths(folders):
    return sorted(f"{folder}/a.png" for folder in folders)


@pytest.fixture
def image_folder(tmp_path):
    picture = as_png(Image.new("RGB", (4, 4)))
    return lambda names: ImageFolder(write_files(tmp_path, dict.fromkeys(names, picture)))


@pytest.mark.parametrize(
    "folders",
    [FROM_0, FROM_1, ["01", "02"], [f"class_{n}" for n in FROM_0]],
    ids=["0", "1", "padded", "class_0"],
)
class TestNumberedFolders:
    def test_the_models_own_numbers_settle_them(self, folders, image_folder):
        dataset = image_folder(names := paths(folders))
        read = annotated(names, classes=Labels(dataset.classes))
        assert read.truths == dataset.targets
        assert not read.warnings

    def test_two_readings_give_no_labels_until_one_is_chosen(self, folders, image_folder):
        names, classes = paths(folders), unnamed(len(folders))
        unsettled = annotated(names, classes=classes)
        assert set(unsettled.truths) == {None}
        assert "columns to folders=sorted" in unsettled.warnings
        chosen = annotated(names, classes=classes, columns="folders=sorted")
        assert chosen.truths == image_folder(names).targets
        assert not chosen.warnings

    @pytest.mark.parametrize("is_named", [True, False])
    def test_a_dataset_keeps_its_own_order(self, folders, image_folder, is_named):
        dataset = image_folder(paths(folders))
        classes = Labels(dataset.classes) if is_named else unnamed(len(folders))
        with spooled(dataset, classes, max_images=100) as (items, _):
            assert [item.truth for item in items] == dataset.targets


@pytest.mark.parametrize(
    ("classes", "given", "truths"),
    [
        (unnamed(12), {"columns": "folders=indices"}, [10, 2]),
        (unnamed(12), {"columns": "folders=none"}, [None, None]),
        (unnamed(12), {"sidecars": {"labels.csv": "10/a.png,7\n2/a.png,8"}}, [7, 8]),
        (Labels(FROM_0), {}, [10, 2]),
        (imagenet_labels(), {}, [10, 2]),
    ],
)
def test_what_settles_a_few_numbered_folders(classes, given, truths):
    assert annotated(paths(["10", "2"]), classes=classes, **given).truths == truths


@pytest.mark.parametrize("folders", [["00", "07", "11"], ["0", "1"]])
def test_numbers_that_sort_as_they_count_need_nothing(folders):
    assert annotated(paths(folders), classes=unnamed(12)).truths == list(map(int, folders))


@pytest.mark.parametrize("subfolder", ["extra", "2019/summer", "3", "bird"])
@pytest.mark.parametrize("root", ["", "a/b/c/d/val/"])
def test_a_subfolder_keeps_its_class(image_folder, subfolder, root):
    names = ["cat/1.png", f"cat/{subfolder}/2.png", "dog/3.png"]
    assert annotated([root + name for name in names]).truths == image_folder(names).targets


def test_a_dataset_whose_known_names_contradict_the_models_order_gives_no_labels(image_folder):
    dataset = image_folder(paths(["cat", "dog", "other"]))
    with spooled(dataset, Labels(["dog", "cat", "rest"]), max_images=9) as (items, _):
        assert [item.truth for item in items] == [None] * 3


@pytest.mark.parametrize("first", [0, 1])
def test_sorted_folders_keep_their_places_where_one_is_missing(image_folder, first):
    places = image_folder(paths(range(first, first + 12))).class_to_idx
    del places["5"]
    read = annotated(paths(places), classes=unnamed(12), columns="folders=sorted")
    assert read.truths == list(places.values())


@pytest.mark.parametrize("folders", ["1235", "123", ["2023/01", "2023/02"]])
def test_folders_that_may_count_from_one_give_no_labels(folders):
    read = annotated(paths(folders), classes=unnamed(5))
    assert set(read.truths) == {None}
    assert "folders=indices" in read.warnings


def test_a_sorted_order_that_cannot_be_known_is_refused():
    with pytest.raises(UserError, match="places in sorted order are unknown"):
        annotated(paths(["10", "2"]), classes=unnamed(12), columns="folders=sorted")


@pytest.mark.parametrize("folder", ["label", "mask"])
def test_a_class_folder_is_no_folder_of_masks(tmp_path, folder):
    scan = as_png(Image.new("1", (4, 4)))
    listing = list_folder(write_files(tmp_path, dict.fromkeys(paths(["bill", folder]), scan)))
    items, _ = annotate(listing, Annotations(), Labels(["bill", folder]))
    assert [item.truth for item in items] == [0, 1]


def test_scans_called_label_are_kept_where_the_classes_are_unknown(tmp_path):
    scan = as_png(Image.new("1", (4, 4)))
    listing = list_folder(write_files(tmp_path, dict.fromkeys(paths(["bill", "label"]), scan)))
    assert without_masks(listing, None) == listing
