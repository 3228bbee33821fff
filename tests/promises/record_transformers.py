"""Record what a release stores for transformers models. It is run as `record.py` is."""

import json
import os
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

checkout, folder = (Path(argument).absolute() for argument in sys.argv[1:])
sys.path.insert(0, str(checkout / "tests"))

from gradsight import app  # noqa: E402
from gradsight.app.cli import main  # noqa: E402
from gradsight.app.runs.loop import Run  # noqa: E402
from support.jobs import finished, photos, rows, submit, until, write_all  # noqa: E402
from support.rigged import RIGGED  # noqa: E402
from support.service import running_server  # noqa: E402


def save_models():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    processor = transformers.ViTImageProcessor(size={"height": 24, "width": 24}, do_normalize=False)
    for name, kind in (("resnet", "ResNetForImageClassification"), ("backbone", "ResNetModel")):
        getattr(transformers, kind)(config).save_pretrained(name)
        processor.save_pretrained(name)


def record_server():
    gate = Path("gate")
    variables = {"GRADSIGHT_DATA_DIR": "data", "GRADSIGHT_TEST_GATE": str(gate.absolute())}
    with running_server("resnet", command=RIGGED, **variables) as client:
        finished(client, uncut := submit(client, photos(12)))
        answers = {"uncut": uncut, "rows": rows(client, uncut)}
        Path("map.jpg").write_bytes(
            client.get(f"{uncut}/images/0/thumbnail?method=gradient").raise_for_status().content
        )
        gate.touch()
        answers["cut"] = submit(client, photos(12, gate_at=11))
        until(client, answers["cut"], lambda status: status["progress"]["done"])
    Path("answers.json").write_text(json.dumps(answers))
    for unwanted in [*Path().glob("gate*"), *Path().glob("data/evaluations/*/cache/*.jpg")]:
        unwanted.unlink()


def record_commands():
    write_all(Path("photos"), photos(12))
    vector = app.predict("photos/0000.png", "backbone").to_dict()
    Path("vector.json").write_text(json.dumps(vector))
    main(["audit", "photos", "--model", "resnet", "--methods", "gradient", "--out", "audit"])
    Path("audit/report.html").unlink()
    measure = Run.measure

    def interrupted(run, span):
        measure(run, span)
        raise KeyboardInterrupt

    Run.measure = interrupted
    main(["evaluate", "photos", "--model", "resnet", "--out", "unfinished"])


if __name__ == "__main__":
    os.environ |= {"GRADSIGHT_PRECISION": "exact", "GRADSIGHT_CHUNK_SECONDS": "0.01"}
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_models()
        record_server()
        record_commands()
        with tarfile.open(folder / "transformers.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
