"""How long work on one image shares the device, shows its progress, and is stopped."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from gradsight.app.service.device_thread import DeviceTime
from gradsight.app.service.served import ServedModel

log = logging.getLogger("gradsight")

#: Takes what is being done, and how many of how many steps of that are done.
Advance = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Pacing:
    """`on_device` runs one step that uses the model. It raises once the work is not wanted."""

    on_device: Callable[[Callable[[], Any]], Any]
    advance: Advance

    @classmethod
    def of_request(
        cls,
        served: ServedModel,
        abandoned: threading.Event | None = None,
        advance: Advance | None = None,
    ) -> Self:
        """All the steps count as one long request, and take turns with other work as that does."""
        on_device = partial(served.call, abandoned=abandoned, time=DeviceTime())
        return cls(on_device, advance or partial(log.debug, "%s: %d of %d"))
