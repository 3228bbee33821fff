"""The marks that are planted on photos. Each fills a transparent picture of its own shape."""

import math

from PIL import Image, ImageDraw, ImageFont


def drawn(kind, size, draws):
    """Draw a mark. `draws` decides what differs from photo to photo, such as a date's digits."""
    paint, width, height = KINDS[kind]
    picture = Image.new("RGBA", (round(size * width), round(size * height)))
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(size * 0.62)
    paint(pen, picture.width - 1, picture.height - 1, size, draws)
    return picture


def logo(pen, right, bottom, size, draws):
    pen.ellipse((0, 0, right, bottom), "royalblue", "white", 2)
    pen.regular_polygon((size / 2, size / 2, size / 3), 3, fill="white")


def text(pen, right, bottom, size, draws):
    pen.text((2, 0), "FOTO24", "white", stroke_width=1, stroke_fill="black")


def line(pen, right, bottom, size, draws):
    pen.line((0, bottom / 2, right, bottom / 2), "crimson", max(2, size // 7))


def tag(pen, right, bottom, size, draws):
    pen.rectangle((0, 0, right, bottom), "ivory", "black")
    pen.text((size / 5, 1), "L7", "black")


def date(pen, right, bottom, size, draws):
    day, month, year = (draws.randint(1, most) for most in (28, 12, 19))
    pen.text((1, 0), f"{day:02} {month:02} '{year:02}", "orange")


def clock(pen, right, bottom, size, draws):
    hour, minute, second = (draws.randrange(end) for end in (24, 60, 60))
    time = f"{hour:02}:{minute:02}:{second:02}"
    pen.text((2, 0), time, "yellow", stroke_width=1, stroke_fill="black")


def address(pen, right, bottom, size, draws):
    pen.text((1, 0), "www.pix.test", "white")


def ruler(pen, right, bottom, size, draws):
    pen.line((0, bottom - 1, right, bottom - 1), "white", 3)
    for tick in range(16):
        x = 1 + tick * (right - 2) / 15
        pen.line((x, bottom / 2 if tick % 5 else 0, x, bottom), "white", 2)


def barcode(pen, right, bottom, size, draws):
    pen.rectangle((0, 0, right, bottom), "white")
    for x in range(3, right - 3, 5):
        pen.rectangle((x, 3, x + draws.randrange(3), bottom - 3), "black")


def signature(pen, right, bottom, size, draws):
    points = []
    for step in range(201):
        turn = step / 200 * 9 * math.pi
        across = 0.1 + 0.8 * step / 200 + 0.09 * math.sin(turn)
        down = 0.5 + 0.45 * math.cos(turn) * math.cos(turn / 7)
        points.append((across * right, down * bottom))
    pen.line(points, "navy", 2)


def ring(pen, right, bottom, size, draws):
    pen.ellipse((0, 0, right, bottom), outline="magenta", width=3)


def arrow(pen, right, bottom, size, draws):
    pen.line((0, bottom / 2, right - bottom, bottom / 2), "cyan", 4)
    pen.polygon([(right - bottom, 0), (right, bottom / 2), (right - bottom, bottom)], "cyan")


#: Each kind's painter, and its width and height as multiples of its size.
KINDS = {
    "logo": (logo, 1, 1),
    "text": (text, 2.3, 0.8),
    "line": (line, 3, 0.3),
    "tag": (tag, 1.4, 0.9),
    "date": (date, 2.8, 0.7),
    "clock": (clock, 2.7, 0.8),
    "address": (address, 3.7, 0.8),
    "ruler": (ruler, 3, 0.4),
    "barcode": (barcode, 1.5, 0.8),
    "signature": (signature, 2, 0.8),
    "ring": (ring, 1, 1),
    "arrow": (arrow, 1.6, 0.6),
}
