"""A DETR whose processor pads does not see the padding, which transformers masks."""

import pytest
import torch
import transformers
from PIL import Image

from gradsight.app import explain, predict
from gradsight.app.samples import SAMPLES
from gradsight.explain.geometry import Region
from gradsight.models import Model, load_model
from support.saveable import LIBRARIES, seeded

pytestmark = pytest.mark.slow
CAT = Image.open(SAMPLES["cat"]).convert("RGB")


@pytest.mark.parametrize("way", ["in memory", "folder"])
def test_detections_are_those_of_the_picture_alone(tmp_path, way):
    network = seeded(LIBRARIES["transformers detr of any size"][0])
    processor = transformers.DetrImageProcessor(
        size={"max_height": 64, "max_width": 64}, pad_size={"height": 64, "width": 64}
    )
    with torch.no_grad():
        output = network(**processor(CAT, do_pad=False, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [CAT.size[::-1]])
    if way == "folder":
        network.save_pretrained(tmp_path)
        processor.save_pretrained(tmp_path)
        (tmp_path / "detr.toml").write_text('checkpoint = "."\nthreshold = 0.0')
        model = load_model(tmp_path / "detr.toml")
    else:
        model = Model(network, transform=processor, task="detection", threshold=0)
    best, found = expected["scores"].argmax(), predict(CAT, model)
    assert found[0].probability == pytest.approx(expected["scores"][best].item(), abs=1e-6)
    assert found[0].box == pytest.approx(expected["boxes"][best].tolist(), abs=0.01)
    assert found.warnings == []
    assert explain(CAT, model).region == Region(0, 0, *CAT.size)
