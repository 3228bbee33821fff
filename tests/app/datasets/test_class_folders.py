"""Class folders are read as torchvision reads them, or refused where that is not known."""

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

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


@pytest.mark.parametrize("folders", [FROM_0, FROM_1, ["01", "02"]], ids=["0", "1", "padded"])
class TestNumberedFolders:
    def test_the_models_own_numbers_settle_them(self, folders, image_folder):
        dataset = image_folder(names := paths(folders))
        read = annotated(names, classes=Labels(dataset.classes))
        assert read.truths == dataset.targets
        assert not read.warnings

    def test_two_readings_are_refused_until_one_is_chosen(self, folders, image_folder):
        names, classes = paths(folders), unnamed(len(folders))
        with pytest.raises(UserError, match="--columns folders=sorted"):
            annotated(names, classes=classes)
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
        (unnamed(12), {"columns": "folders=sorted"}, [2, 4]),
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
