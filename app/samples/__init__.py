"""Pictures that ship with the package. README.md beside them has the credits."""

from pathlib import Path

FOLDER = Path(__file__).parent
SAMPLES = {path.stem: path for path in sorted(FOLDER.glob("*.jpg"))}
