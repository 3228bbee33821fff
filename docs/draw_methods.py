"""Draws docs/methods.jpg: every method's overlay on one sample picture, and the first map."""

from pathlib import Path

from PIL import Image, ImageDraw

from gradsight.app import explain
from gradsight.app.samples import SAMPLES
from gradsight.explain import METHODS
from gradsight.models import load_model

SIDE, CAPTION, COLUMNS = 220, 30, 6


def main() -> None:
    model, photo = load_model("timm/resnet18.a1_in1k"), Image.open(SAMPLES["coffee"])
    results = {name: explain(SAMPLES["coffee"], model, method=name) for name in METHODS}
    results["auto"].overlay.convert("RGB").save(Path(__file__).parent / "walkthrough/map.jpg")
    seen = results["gradient"].region
    box = (seen.left, seen.top, seen.left + seen.width, seen.top + seen.height)
    pictures = {"photo": photo} | {name: result.overlay for name, result in results.items()}

    rows = -(-len(pictures) // COLUMNS)
    sheet = Image.new("RGB", (COLUMNS * SIDE, rows * (SIDE + CAPTION)), "white")
    for place, (name, picture) in enumerate(pictures.items()):
        x, y = place % COLUMNS * SIDE, place // COLUMNS * (SIDE + CAPTION)
        sheet.paste(picture.resize((SIDE - 4, SIDE - 4), box=box), (x + 2, y + CAPTION))
        ImageDraw.Draw(sheet).text((x + 4, y + 8), name, "black", font_size=17)
    sheet.save(Path(__file__).with_name("methods.jpg"), quality=88, subsampling=0)


if __name__ == "__main__":
    main()
