"""`gradsight`, with two kinds of image that put a test in control of when things go wrong.

Reading a GATE image waits while the file named by GRADSIGHT_TEST_GATE exists, and notes the
process in a file beside it. Reading a POISON image kills the process.
"""

import os
import signal
import sys
import time
from pathlib import Path

from gradsight.app.cli import main
from gradsight.app.imaging.reader import ImageReader

GATE, POISON = b"<gate>", b"<poison>"
RIGGED = [sys.executable, "-P", __file__]
_read = ImageReader._read


def rigged_read(reader, source):
    data = _read(reader, source)
    if data.endswith(POISON):
        os.kill(os.getpid(), signal.SIGKILL)
    if data.endswith(GATE):
        gate = Path(os.environ["GRADSIGHT_TEST_GATE"])
        gate.with_suffix(f".{os.getpid()}").touch()
        while gate.exists():
            time.sleep(0.02)
    return data


if __name__ == "__main__":
    ImageReader._read = rigged_read
    sys.exit(main())
