"""ClassLabel metadata, YAML splits, and files of labels or splits that cannot be parsed."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from cilcore.data.pack import pack_source
from cilcore.errors import InvalidInput
from tests.support.dataset_sources import (
    assert_invalid_input,
    encode_image,
    make_image_files,
    make_random_pixels,
    write_directory,
    write_npz,
)

NAMES = ["ant", "bee", "cat"]
IMAGES = make_image_files(*(f"images/{name}" for name in NAMES), count=4)
SPLITS = {
    "train": [path for path in IMAGES if path[-5] in "01"],
    "test": [path for path in IMAGES if path[-5] in "23"],
}


def encode_parquet(split, names, unlabeled=(), paths=None, **columns):
    """`unlabeled` contains the label cells of additional rows."""
    paths = SPLITS[split] if paths is None else paths
    images = [IMAGES[path] for path in paths] + [encode_image(make_random_pixels(8, 8, 3, seed=99))] * len(unlabeled)
    labels = [names.index(path.split("/")[1]) for path in paths] + list(unlabeled)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}})}
    write_table(pa.table({"image": images, "label": labels, **columns}, metadata=metadata), file := io.BytesIO())
    return {f"{split}-00000-of-00001.parquet": file.getvalue()}


def get_targets(paths):
    return [NAMES.index(path.split("/")[-2]) for path in paths]


def encode_yaml(**lists):
    return "".join(f"{key}:\n" + "".join(f"- {item}\n" for item in items) for key, items in lists.items()).encode()


@pytest.fixture
def read_files(decode_dataset, tmp_path_factory):
    return lambda files, **options: (
        decode_dataset(write_directory(tmp_path_factory.mktemp("source"), files), **options).info
    )


@pytest.fixture
def expected_hash(read_files):
    return read_files(encode_parquet("train", NAMES) | encode_parquet("test", NAMES)).hash


@pytest.mark.parametrize("test_names", [NAMES[::-1], ["ant", "unused", "cat", "bee"], [*NAMES, "unused"]])
def test_class_labels_are_matched_by_name(read_files, expected_hash, test_names):
    assert read_files(encode_parquet("train", NAMES) | encode_parquet("test", test_names)).hash == expected_hash


@pytest.mark.parametrize(("test_names", "cells"), [(NAMES[::-1], [3]), (["bee", "ant", "cat", "cat"], [])])
def test_a_class_label_without_one_name_is_rejected(read_files, test_names, cells):
    train_names = NAMES if cells else ["cat", "cat", "ant", "bee"]
    with pytest.raises(InvalidInput) as error:
        read_files(encode_parquet("train", train_names) | encode_parquet("test", test_names, cells))
    assert error.value.field.startswith("test-00000-of-00001.parquet, row")


@pytest.mark.parametrize("cell", [-1, None])
def test_unlabeled_rows_are_excluded(read_files, expected_hash, cell):
    info = read_files(encode_parquet("train", NAMES, [cell] * 3) | encode_parquet("test", NAMES, [cell]))
    assert (info.hash, info.class_names) == (expected_hash, NAMES)
    assert "not labelled images: 4" in info.notes[0]


def test_an_unlabeled_split_takes_no_labels_from_another_column(read_files):
    train = encode_parquet("train", NAMES, camera=[0, 1, 2] * 2)
    test = encode_parquet("test", NAMES, [-1] * 6, paths=[], camera=[0, 1, 2] * 2)
    assert read_files(train | test).hash == read_files(train).hash


def test_minus_one_is_a_class_without_class_label_metadata(read_files):
    table = "path,label\n" + "".join(f"{path},{1 if 'ant' in path else -1}\n" for path in IMAGES)
    assert read_files(IMAGES | {"labels.csv": table.encode()}).labels == [-1, 1]


@pytest.mark.parametrize(("suffix", "encode"), [("yaml", encode_yaml), ("json", lambda **x: json.dumps(x).encode())])
def test_parallel_lists_are_read_like_a_csv(decode_dataset, read_files, source, target, suffix, encode):
    files = {}
    tables = {}
    for split, paths in SPLITS.items():
        files[f"splits/set_{split}.{suffix}"] = encode(data=[f"data/{p}" for p in paths], targets=get_targets(paths))
        rows = "".join(f"{path},{label}\n" for path, label in zip(paths, get_targets(paths), strict=True))
        tables[f"{split}.csv"] = f"path,label\n{rows}".encode()
    expected = read_files(IMAGES | tables)
    assert expected.test_counts == [2, 2, 2]
    assert (
        decode_dataset(write_directory(source, IMAGES | files)).info
        == decode_dataset(pack_source(source, target)).info
        == expected
    )


@pytest.mark.parametrize("prefix", [b"", b"version: 1\n"])
def test_yaml_lists_of_equal_length_can_be_splits(read_files, prefix):
    assert read_files(IMAGES | {"lists.yml": prefix + encode_yaml(**SPLITS)}).test_counts == [2, 2, 2]


def test_yaml_that_repeats_the_directories_keeps_their_hash(read_files):
    splits = {split: [path.replace("images", split) for path in paths] for split, paths in SPLITS.items()}
    images = {path.replace("images", split): IMAGES[path] for split, paths in SPLITS.items() for path in paths}
    lists = {f"{split}.yaml": encode_yaml(data=paths, targets=get_targets(paths)) for split, paths in splits.items()}
    assert read_files(images | lists).hash == read_files(images).hash


@pytest.mark.parametrize(
    "files",
    [
        {"config.yaml": b"names: [ant, bee]\nexample: images/ant/0.png\nmodel: !custom {"},
        {"labels.txt": b"Ant\nHoney bee\nCat\n"},
        {"label_map.json": b'{"ant": 0, "bee": 1, "cat": 2}'},
        {f"boxes/annotation_{index}.xml": b"<box/>" for index in range(len(IMAGES))},
        {"test.py": b"", "split_data.ipynb": b"{}"},
    ],
)
def test_other_files_do_not_change_the_hash(read_files, files):
    assert read_files(IMAGES | files).hash == read_files(IMAGES).hash


UNPARSED_FILES = {
    "split.xml": b"<split/>",
    "test.h5": b"\x89HDF",
    "splits/fold0.pkl": b"\x80",
    "val.yaml": encode_yaml(indices=[1, 5, 9]),
    "labels.xlsx": b"PK",
    "annotations.xml": b"<images/>",
    "labels.csv": "".join(f"id{index},{index % 2}\n" for index in range(len(IMAGES))).encode(),
    "malformed.yaml": encode_yaml(**SPLITS) + b"{",
}


@pytest.mark.parametrize("name", UNPARSED_FILES)
def test_an_unparsed_file_of_labels_or_splits_is_rejected(decode_dataset, read_files, source, target, name):
    write_directory(source, IMAGES | {name: UNPARSED_FILES[name]})
    for get_source in (lambda: source, lambda: pack_source(source, target)):
        with assert_invalid_input(name):
            decode_dataset(get_source())
    assert decode_dataset(source, skip=name).info.hash == read_files(IMAGES).hash


def test_a_split_file_beside_arrays_is_rejected(decode_dataset, source):
    write_directory(source, {"test_indices.txt": b"0\n1\n"})
    write_npz(source / "data.npz", x=make_random_pixels(8, 8, 8), y=np.arange(8) % 2)
    with assert_invalid_input("test_indices.txt"):
        decode_dataset(source)
    assert decode_dataset(source, skip="*.txt").info.labels == [0, 1]
