"""Each image's domain and source name, as they are stored."""

import hashlib
import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from cilcore.data.decode import preview_source
from cilcore.data.options import ReadOptions
from cilcore.data.sample_names import NAMES_FILE, find_train_indices
from cilcore.learn.data.dataset import DeviceDataset
from tests.support.dataset_sources import (
    assert_invalid_input,
    encode_image,
    make_image_files,
    write_directory,
    write_npz,
    write_tar,
    write_zip,
)

DOMAINS = ["clipart", "real", "sketch"]
CLASSES = ["ant", "bee"]
# The first three pixels are the domain index, the class index and a serial number. `clipart` has no training bee.
ITEMS = [
    (split, DOMAINS[d], CLASSES[c], np.array([[d, c, 10 * s + n]], np.uint8))
    for s, split in enumerate(("train", "test"))
    for d in (2, 0, 1)
    for c in (1, 0)
    for n in range(1 if s else (d + 1) * ((d, c) != (0, 1)))
]


def make_files(pattern):
    return {pattern.format(*item[:3], index): encode_image(item[3]) for index, item in enumerate(ITEMS)}


def make_table(header):
    rows = [f"{index}.png,{label},{split},{domain}" for index, (split, domain, label, _) in enumerate(ITEMS)]
    return "\n".join([header, *rows]).encode()


def make_arrays():
    arrays = {}
    for split in ("train", "test"):
        _, domains, labels, images = zip(*(item for item in ITEMS if item[0] == split), strict=True)
        arrays |= {f"x_{split}": np.array(images), f"y_{split}": labels, f"style_{split}": domains}
    return arrays


def make_parquet_files():
    files = {}
    metadata = {"huggingface": json.dumps({"info": {"features": {"style": {"names": DOMAINS}}}})}
    for split in ("train", "test"):
        items = [item for item in ITEMS if item[0] == split]
        rows = [{"image": encode_image(x), "label": y, "style": DOMAINS.index(d)} for _, d, y, x in items]
        parquet.write_table(pa.Table.from_pylist(rows, metadata=metadata), file := io.BytesIO())
        files[f"{split}.parquet"] = file.getvalue()
    return files


def make_webdataset():
    records = ({"split": split, "style": domain, "label": label} for split, domain, label, _ in ITEMS)
    return make_files("{3}.png") | {f"{i}.json": json.dumps(record).encode() for i, record in enumerate(records)}


SOURCES = {
    "split, domain, class": (lambda: make_files("root/{0}/{1}/{2}/{3}.png"), {"domain_level": 1}),
    "domain, split, class": (lambda: make_files("{1}/{0}/{2}/{3}.png"), {"domain_level": 1, "class_level": 2}),
    "class, domain": (lambda: make_files("{0}/{2}/{1}/{3}.png"), {"domain_level": 2}),
    "inner wrapper": (lambda: make_files("{0}/{1}/{1}/{2}/{3}.png"), {"domain_level": 1}),
    "manifest": (lambda: make_files("{3}.png") | {"a.manifest.csv": make_table("image,label,split,domain")}, {}),
    "table": (lambda: make_files("{3}.png") | {"a.csv": make_table("path,kind,split,style")}, {"domain_column": 4}),
    "parquet": (make_parquet_files, {"domain_column": "style"}),
    "webdataset": (make_webdataset, {"domain_column": "style"}),
}


def assert_stored_domains(decoded):
    info = decoded.info
    assert info.domains == DOMAINS
    assert info.train_domain_counts == [[1, 0], [2, 2], [3, 3]]
    assert info.test_domain_counts == [[1, 1]] * 3
    dataset = DeviceDataset(decoded.directory, None, torch.device("cpu"))
    for split in ("train", "test"):
        pixels = decoded.load_images(split)[:, 0, :, 0]
        assert dataset.get_domains(split).tolist() == pixels[:, 0].tolist()
        assert np.load(decoded.directory / f"{split}_classes.npy").tolist() == pixels[:, 1].tolist()


@pytest.mark.parametrize("case", SOURCES)
def test_every_format_stores_the_same_domains(decode_dataset, source, tmp_path, case):
    make_source, options = SOURCES[case]
    decoded = decode_dataset(write_zip(source, make_source()), **options)
    assert_stored_domains(decoded)
    from_arrays = decode_dataset(write_npz(tmp_path / "arrays", **make_arrays()), domain_column="style")
    assert decoded.info.hash == from_arrays.info.hash


@pytest.mark.parametrize("is_zipped", [False, True])
def test_domainnet_imports_as_downloaded(decode_dataset, source, tmp_path, is_zipped):
    images = make_files("{1}/{2}/{3}.png")
    lists = dict.fromkeys((f"{domain}_{split}.txt" for split, domain, _, _ in ITEMS), b"")
    for path, (split, domain, label, _) in zip(images, ITEMS, strict=True):
        lists[f"{domain}_{split}.txt"] += f"{path} {CLASSES.index(label)}\n".encode()
    write_directory(source, lists if is_zipped else lists | images)
    for domain in DOMAINS if is_zipped else ():
        write_zip(source / f"{domain}.zip", {path: images[path] for path in images if path.startswith(domain)})
    decoded = decode_dataset(source, domain_level=1)
    assert_stored_domains(decoded)
    assert decoded.info.class_names == CLASSES
    preview_source(source, ReadOptions(domain_level=1), manifest_path=(manifest := tmp_path / "a.manifest.csv"))
    assert decode_dataset(manifest).info.hash == decoded.info.hash


def test_hash_covers_domains_only_if_they_are_read(decode_dataset, source):
    write_directory(source, make_files("{3}.png") | {"a.csv": make_table("path,label,split,domain")})
    decoded = decode_dataset(source)
    images = [image for split in ("train", "test") for image in decoded.load_images(split)]
    content = json.dumps([[1, 3, 1], CLASSES, None, [6, 5], [3, 3]]).encode()
    content += b"".join(hashlib.sha256(image).digest()[:16] for image in images)
    assert decoded.info.hash == hashlib.sha256(content).hexdigest()[:32]
    assert decode_dataset(source, domain_column="domain").info.hash != decoded.info.hash


def test_drawn_split_holds_out_images_of_each_domain(decode_dataset, source):
    files = make_image_files("a/ant", "a/bee", "b/ant", "b/bee", count=10) | make_image_files("c/cat", "b/cat", count=1)
    info = decode_dataset(write_tar(source, files), domain_level=1).info
    assert [row[:2] for row in info.test_domain_counts] == [[2, 2], [2, 2], [0, 0]]
    preview = preview_source(source, ReadOptions(domain_level=1))
    assert (
        (preview.train_counts, preview.test_counts) == (info.train_counts, info.test_counts) == ([16, 16, 1], [4, 4, 1])
    )


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"domain_level": 1}, "dataset", "are the classes"),
        ({"domain_level": 2}, "domain_level", "none for ant/"),
        ({"domain_column": "style"}, "domain_column", "none for ant/"),
        ({"domain_level": 1, "class_level": 1}, "domain_level", "class_level"),
        ({"domain_level": 1, "domain_column": "style"}, "domain_column", "domain_level"),
    ],
)
def test_invalid_domain_option_is_rejected(decode_dataset, source, options, field, message):
    files = make_image_files("ant", "bee")
    table = "\n".join(["path,label", *(f"{path},{path[:3]}" for path in files)])
    with assert_invalid_input(field, message):
        decode_dataset(write_zip(source, files | {"labels.csv": table.encode()}), **options)


def test_source_rows_map_to_stored_images(decode_dataset, source):
    arrays = make_arrays()
    decoded = decode_dataset(write_npz(source, **arrays))
    indices = find_train_indices(decoded.directory, [7, "0", 10])
    assert (decoded.load_images("train")[indices, ..., 0] == arrays["x_train"][[7, 0, 10]]).all()
    with assert_invalid_input("scenario.shot_list", "'11' matches 0"):
        find_train_indices(decoded.directory, [11])


def test_source_paths_map_to_stored_images(decode_dataset, source):
    decoded = decode_dataset(write_zip(source, make_files("{0}/{2}/{3}.png")))
    indices = find_train_indices(decoded.directory, ["/data/CUB/train/bee/2.png", "ant\\3.png", "4.png"])
    assert (decoded.load_images("train")[indices, ..., 0] == [item[3] for item in ITEMS[2:5]]).all()
    with assert_invalid_input("scenario.shot_list", "matches 0"):
        find_train_indices(decoded.directory, ["ant/2.png"])
    (decoded.directory / NAMES_FILE).unlink()
    with assert_invalid_input("dataset", "add it again"):
        find_train_indices(decoded.directory, ["4.png"])
