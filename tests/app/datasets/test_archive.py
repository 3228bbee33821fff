import gzip
import io
import random
import stat
import struct
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from dataclasses import replace

import pytest

from gradsight.app.datasets import BatchLimits, unpack
from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError

JPEG = b"\xff\xd8\xff\xe0"
DICOM = bytes(128) + b"DICM"
LIMITS = BatchLimits(100, 64 * 2**20, 2**30, "use /v1/evaluations")


def as_zip(files, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def as_tar(files, **header):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            for field, value in header.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def as_tgz(files):
    return gzip.compress(as_tar(files), 1, mtime=0)


every_format = pytest.mark.parametrize("pack", [as_zip, as_tar, as_tgz])


@pytest.fixture
def read(tmp_path):
    def read(data, **limits):
        (tmp_path / "upload").write_bytes(data)
        return unpack(
            tmp_path / "upload", tmp_path / "out", limits=replace(LIMITS, **limits)
        ).images

    return read


@every_format
def test_images_come_out_in_order_under_generated_names(read, pack, tmp_path):
    images = {
        "set/dogs/1.JPG": JPEG + b"dog",
        "set/cats/1.JPG": JPEG + b"cat",
        "set/猫 é.png": b"broken",
        "set/IM0001": DICOM + bytes(3 * 2**20),
        f"set/{'long ' * 40}.jpg": JPEG,
    }
    junk = ["set/", "__MACOSX/set/._1.JPG", "set/._1.JPG", "set/Thumbs.db", "set/paper.pdf"]
    items = read(pack(dict.fromkeys(junk, b"") | images))
    assert [(item.name, item.file.read_bytes()) for item in items] == list(images.items())
    stored = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(stored) == len(images)
    assert all(path.name.isdigit() for path in stored)


def test_two_archives_share_a_folder(read):
    first, second = (read(as_zip({"a.jpg": content}))[0] for content in (b"1", b"2"))
    assert first.file.read_bytes() == b"1"
    assert second.file.read_bytes() == b"2"


@every_format
def test_backslashes_dots_and_decomposed_accents(read, pack):
    items = read(pack({"cats\\a.jpg": JPEG, "./cafe\u0301.jpg": JPEG}))
    assert [item.name for item in items] == ["cats/a.jpg", "caf\xe9.jpg"]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "utf-8") for name in ("Müll.jpg", "猫/1.jpg", "кошка/é.jpg", "ñ.png", "🐈.jpg")),
        *((name, "cp437") for name in ("Müll.jpg", "café/Größe.jpg", "ñ.png")),
    ],
)
def test_zip_names_without_the_utf8_flag(read, name, encoding):
    raw = name.encode(encoding)
    stand_in = "x" * len(raw)
    assert read(as_zip({stand_in: JPEG}).replace(stand_in.encode(), raw))[0].name == name


@pytest.mark.skipif(sys.version_info < (3, 12), reason="zipfile reads the field from 3.12 on")
def test_a_zip_name_in_the_unicode_path_field(read):
    info = zipfile.ZipInfo("___.jpg")
    field = struct.pack("<BL", 1, zlib.crc32(b"___.jpg")) + "кот.jpg".encode()
    info.extra = struct.pack("<HH", 0x7075, len(field)) + field
    assert read(as_zip({info: JPEG}))[0].name == "кот.jpg"


@every_format
@pytest.mark.parametrize("name", ["../a.jpg", "x/../../a.txt", "/a.jpg", "C:\\a.jpg", "..\\a.jpg"])
def test_an_entry_that_escapes_is_refused_and_nothing_is_left(read, pack, name, tmp_path):
    with pytest.raises(UserError, match="outside the archive"):
        read(pack({"good.jpg": JPEG, name: JPEG}))
    assert {path.name for path in tmp_path.rglob("*")} - {"out"} == {"upload"}


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_tar_links_are_refused(read, kind):
    with pytest.raises(UserError, match=r"'a\.jpg' is a link"):
        read(as_tar({"a.jpg": b""}, type=kind, linkname="b.jpg"))


def test_zip_links_are_refused(read):
    info = zipfile.ZipInfo("a.jpg")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(UserError, match=r"'a\.jpg' is a link"):
        read(as_zip({info: b"b.jpg"}))


@every_format
def test_limits_are_exact_and_name_their_setting(read, pack):
    data = pack({"a.jpg": bytes(100), "b.jpg": bytes(101), "notes.txt": bytes(99)})
    fits, too_large = read(data, max_images=2, max_image_bytes=100, max_unpacked_bytes=300)
    assert fits.error is None
    assert "GRADSIGHT_MAX_IMAGE_BYTES" in too_large.error
    assert too_large.file.read_bytes() == b""
    with pytest.raises(TooLargeError, match="more than 1 images; use /v1/evaluations"):
        read(data, max_images=1)
    with pytest.raises(TooLargeError, match=r"299 bytes.*GRADSIGHT_MAX_UNPACKED_BYTES"):
        read(data, max_unpacked_bytes=299)


@pytest.mark.parametrize("pack", [as_zip, as_tar])
def test_too_many_images_are_refused_before_any_is_read_or_written(
    read, pack, tmp_path, monkeypatch
):
    data = pack({f"{number}.jpg": JPEG for number in range(3)})
    for reader, method in ((zipfile.ZipFile, "open"), (tarfile.TarFile, "extractfile")):
        monkeypatch.setattr(reader, method, lambda *_: pytest.fail("an entry was read"))
    with pytest.raises(TooLargeError, match="more than 2 images"):
        read(data, max_images=2)
    assert [path.name for path in tmp_path.iterdir()] == ["upload"]


def test_a_zip_that_understates_a_size_gets_no_more_room(read):
    data = as_zip({"a.jpg": bytes(77_777)})
    (item,) = read(data.replace(struct.pack("<L", 77_777), struct.pack("<L", 10)))
    assert "damaged" in item.error
    assert item.file.read_bytes() == b""


def test_huge_headers_are_refused(read):
    for before in ({}, {"first.jpg": b""}):
        with pytest.raises(TooLargeError, match="list of files"):
            read(as_tgz({**before, "a" * 5_000_000: b""}))
    with pytest.raises(UserError, match="1024 characters"):
        read(as_zip({"a/" * 600 + "a.jpg": b""}))


def test_the_number_of_entries_is_bounded(read, monkeypatch):
    monkeypatch.setattr(BatchLimits, "max_entries", 5)
    with pytest.raises(TooLargeError, match="more than 5 entries"):
        read(as_tar({f"{n}.txt": b"" for n in range(6)}))


@every_format
def test_memory_does_not_grow_with_an_entry(read, pack):
    data = pack({"a.jpg": bytes(32 * 2**20)})
    tracemalloc.start()
    try:
        (item,) = read(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert item.file.stat().st_size == 32 * 2**20
    assert peak < 12 * 2**20


def test_a_gzip_stream_is_never_rewound(read, monkeypatch):
    monkeypatch.setattr(gzip._GzipReader, "_rewind", None)
    assert len(read(as_tgz({f"IM{n}": DICOM + bytes(200_000) for n in range(5)}))) == 5


def test_a_damaged_zip_entry_fails_alone(read):
    data = as_zip({"a.jpg": b"first", "b.jpg": b"second"}, zipfile.ZIP_STORED)
    damaged, whole = read(data.replace(b"first", b"fxrst"))
    assert "CRC" in damaged.error
    assert whole.error is None
    assert whole.file.read_bytes() == b"second"


@pytest.mark.parametrize(
    "damage",
    [
        lambda tar: tar[:1024],
        lambda tar: tar[:1700],
        lambda tar: tar[:1024] + b"?" + tar[1025:],
        lambda tar: tar[:1024] + bytes(512) + tar[1536:],
        lambda tar: gzip.compress(tar)[:-4],
        lambda tar: gzip.compress(tar, 0).replace(b"xxxx", b"xyxx", 1),
    ],
    ids=["between entries", "in an entry", "bad header", "blank header", "cut gzip", "gzip CRC"],
)
def test_a_damaged_tar_never_passes_for_a_shorter_one(read, damage):
    with pytest.raises(UserError, match="damaged or cut short"):
        read(damage(as_tar({"a.jpg": b"x" * 512, "b.jpg": b"y" * 512})))


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "password"), (10, 9, "Deflate64")])
def test_zip_features_that_are_not_read_are_named(read, offset, value, cause):
    data = bytearray(as_zip({"a.jpg": JPEG}))
    data[data.index(b"PK\x01\x02") + offset] = value
    with pytest.raises(UnsupportedFormatError, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "not a zip"), (b"7z\xbc\xaf", "not a zip"), (as_zip({"a.txt": b""}), "no images")],
    ids=["empty", "7z", "no images"],
)
def test_what_is_not_an_archive_of_images(read, data, cause):
    with pytest.raises(UserError, match=cause):
        read(data)


@pytest.mark.parametrize("pack", [as_zip, as_tgz])
def test_random_damage_never_changes_an_image_unnoticed(read, pack):
    rng = random.Random(0)
    files = {f"{n}.jpg": rng.randbytes(80) for n in range(3)}
    # A fixed date keeps the zip's bytes the same from run to run.
    seed = pack({zipfile.ZipInfo(n) if pack is as_zip else n: c for n, c in files.items()})
    refusals = []
    for _ in range(300):
        data = bytearray(seed)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            items = read(data)
        except UserError as error:
            refusals.append(str(error))
        else:
            assert len(items) == len(files)
            assert all(item.error or item.file.read_bytes() == files[item.name] for item in items)
    assert refusals
    assert all(message.isprintable() for message in refusals)
