"""A file of class names is read in full or rejected."""

import pytest

from tests.data.readers.test_converters import NAMES, make_manifest, make_shards, make_table
from tests.support.dataset_sources import assert_invalid_input, make_image_files, write_zip

DAMAGED_LISTS = {
    "empty": b"",
    "missing row": b"0,ant\n1,bee\n",
    "invalid label": b"#DIV/0!,ant\n1,bee\n2,cat\n",
    "missing name": b"0,\n1,bee\n2,cat\n",
    "empty column": b"0,\n1,\n2,\n",
    "extra column": b"0,ant,insect\n1,bee,insect\n2,cat,mammal\n",
    "numbered from 1": b"1,ant\n2,bee\n3,cat\n",
    "two names": b"0,ant\n1,bee\n2,cat\n2,dog\n",
    "Windows-1252": "0,ant\n1,bee\n2,Vögel\n".encode("cp1252"),
}


@pytest.mark.parametrize("make_files", [make_table, make_shards])
@pytest.mark.parametrize("case", DAMAGED_LISTS)
def test_damaged_class_list_is_rejected(decode_dataset, source, make_files, case):
    with assert_invalid_input("classes.csv", "--skip"):
        decode_dataset(write_zip(source, make_files() | {"classes.csv": DAMAGED_LISTS[case]}))


def test_incomplete_class_list_of_text_labels_is_rejected(decode_dataset, source):
    with assert_invalid_input("words.txt", "n02"):
        decode_dataset(write_zip(source, make_image_files("n01", "n02") | {"words.txt": b"n01\tfrog\n"}))


def test_conflicting_class_lists_are_rejected(decode_dataset, source):
    with assert_invalid_input("classes.csv, names.txt", "--skip"):
        decode_dataset(write_zip(source, make_table() | {"names.txt": b"0 a\n1 b\n2 c\n"}))


@pytest.mark.parametrize(
    ("name", "text", "expected_names"),
    [
        ("classes.csv", "0,ant\n1,bee hive\n2,Vo\N{COMBINING DIAERESIS}gel", NAMES),
        ("classes.csv", "0.0,ant\n1.0,bee hive\n2.00E+00,Vögel", NAMES),
        ("classes.csv", '0,"shirt, red"\n1,"shirt, blue"\n2,hat', ["shirt, red", "shirt, blue", "hat"]),
        ("classes.txt", "ant\r\nbee hive\r\nVögel\r\n", NAMES),
        ("classes.json", '{"0": ["n1", "ant"], "1": ["n2", "bee hive"], "2": ["n3", "Vögel"]}', NAMES),
    ],
)
def test_class_names_are_read_in_full(decode_dataset, source, name, text, expected_names):
    files = make_table()
    del files["classes.csv"]
    assert decode_dataset(write_zip(source, files | {name: text.encode()})).info.class_names == expected_names


@pytest.mark.parametrize("content", [b"ant\nbee hive\n", b"0\n1\n2\n", b"ant,0\nbee,1\ncat,2\n"])
def test_unused_class_list_is_reported_as_excluded(decode_dataset, source, content):
    info = decode_dataset(write_zip(source, make_table() | {"classes.csv": content})).info
    assert info.class_names is None
    assert any("classes.csv" in note for note in info.notes)


def test_labels_in_exponent_notation_are_integers(decode_dataset, source):
    files = make_manifest()
    for label in range(3):
        files["birds.manifest.csv"] = files["birds.manifest.csv"].replace(b",%d," % label, b",%.18e," % label)
    assert decode_dataset(write_zip(source, files)).info.labels == [0, 1, 2]
