"""The same labelled images as Parquet and as shards, written as the Hub and WebDataset do."""

import io
import json
import tarfile

import pyarrow
import pyarrow.parquet


def parquet_bytes(columns, features=None, **options):
    table = pyarrow.table(columns)
    if features:
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def hub_parquet(images, labels, class_names, **options):
    """`images` maps names to files, and `labels` number the `class_names`."""
    cells = [{"bytes": data, "path": name} for name, data in images.items()]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": class_names}}
    return parquet_bytes({"image": cells, "label": labels}, features, **options)


def shard(files, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def labelled_shard(images, labels, mode="w"):
    files = {}
    for (name, data), label in zip(images.items(), labels, strict=True):
        files |= {name: data, f"{name.partition('.')[0]}.cls": str(label).encode()}
    return shard(files, mode)
