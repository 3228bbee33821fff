"""Models whose answers follow a picture's colours, and a server for them in this process."""

import contextlib
import threading

import httpx2
import numpy as np
import torch
import uvicorn
from PIL import Image, ImageDraw
from torch import nn

from gradsight.app import create_app
from gradsight.models import InputSpec, Labels, Model
from support.service import encoded, wait_for

SIZE = (200, 100)
SEEN = (50, 0, 150, 100)  # The models crop the sides away.
RED, BLUE = (60, 10, 95, 40), (110, 60, 140, 85)
CHANNELS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)}


def picture(*painted):
    """A red and a smaller blue patch on black, and then these (colour, box)."""
    image = Image.new("RGB", SIZE)
    for colour, (left, top, right, bottom) in (("red", RED), ("blue", BLUE), *painted):
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), colour)
    return image


PICTURE = encoded(picture())


def coverage(boxes):
    """How many of the boxes hold each pixel's centre."""
    y, x = np.indices(SIZE[::-1]) + 0.5
    return sum(
        (
            (left <= x) & (x < right) & (top <= y) & (y < bottom)
            for left, top, right, bottom in boxes
        ),
        np.zeros_like(x),
    )


def colour_model(name, labels, gain=20, stem="stem"):
    """A class's logit is `gain` times its colour's share of the picture. The first wins a tie."""
    network = nn.Sequential()
    network.add_module(stem, nn.Conv2d(3, len(labels), 1, bias=False))
    network.extend([nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    network.append(nn.Linear(len(labels), len(labels)))
    network[0].weight.data = torch.tensor(
        [CHANNELS.get(each, (0, 0, 0)) for each in labels]
    ).float()[..., None, None]
    network[-1].weight.data = gain * torch.eye(len(labels))
    network[-1].bias.data = -0.01 * torch.arange(len(labels))
    named = Labels(labels, [["crimson"] if each == "red" else [] for each in labels])
    return Model(network.eval(), named, name=name, input=InputSpec((40, 40), mean=0, std=1))


@contextlib.contextmanager
def serving(*models, folder, **settings):
    """Gives a client. A thread starts sooner than a process, and takes models as they are."""
    app = create_app(*models, data_dir=folder, precision="exact", **settings)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started or not thread.is_alive())
        _, port = server.servers[0].sockets[0].getsockname()
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
