"""`gradsight`, with two kinds of image that put a test in control of when things go wrong.

Reading a GATE image waits while the file named by GRADSIGHT_TEST_GATE exists, and notes the
process in a file beside it. Reading a POISON image kills the process.
"""

import os
import signal
import sys
import time
from pathlib import Path

from gradsight.app import cli

GATE, POISON = b"<gate>", b"<poison>"
RIGGED = [sys.executable, "-P", __file__]


def rig(replace):
    """Rig the reader of images, with `setattr` or a stand-in for it that can be undone."""
    from gradsight.app.imaging.reader import ImageReader

    read = ImageReader._read

    def rigged_read(reader, source):
        data = read(reader, source)
        if data.endswith(POISON):
            os.kill(os.getpid(), signal.SIGKILL)
        if data.endswith(GATE):
            gate = Path(os.environ["GRADSIGHT_TEST_GATE"])
            gate.with_suffix(f".{os.getpid()}").touch()
            while gate.exists():
                time.sleep(0.02)
        return data

    replace(ImageReader, "_read", rigged_read)


if __name__ == "__main__":
    with cli._without_collection():  # As the command itself imports torch.
        rig(setattr)
    sys.exit(cli.main())
