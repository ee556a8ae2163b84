import json

import pytest

from cilcore.data.pack import pack_source
from tests.support.dataset_sources import (
    CONTAINER_WRITERS,
    assert_invalid_input,
    make_image_files,
    write_directory,
    write_zip,
)

IMAGES = make_image_files("img", count=4)
ROWS = [("img/0.png", "café"), ("img/1.png", "café"), ("img/2.png", "NA"), ("img/3.png", "NA")]


def encode_table(header="path,label\n", row="{},{}\n", rows=ROWS) -> bytes:
    return (header + "".join(row.format(*cells) for cells in rows)).encode()


@pytest.fixture
def read_table(decode_dataset, source):
    return lambda content: decode_dataset(write_directory(source, IMAGES | {"labels.csv": content}) / "labels.csv")


@pytest.mark.parametrize(
    "content",
    [
        encode_table(header=""),
        encode_table("\ufeffFile Name;Class\r\n", "{};{}\r\n"),
        encode_table("species\tfile\n", "{1}\t./{0}\n"),
        encode_table("My photos\n\npath, label\n", '"{}", "{}"\n,\n'),
        encode_table("My photos,\n"),
        encode_table(",image,width,label\n", "0,{},8,{}\n"),
        encode_table().replace(b"/", b"\\"),
    ],
)
def test_csv_dialects_decode_identically(read_table, content):
    info = read_table(content).info
    assert info.labels == ["NA", "café"]
    assert info == read_table(encode_table()).info


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
def test_a_table_among_the_files_gives_the_labels(decode_dataset, read_table, tmp_path, write):
    files = {f"wrap/{name}": content for name, content in (IMAGES | {"labels.csv": encode_table()}).items()}
    assert decode_dataset(write(tmp_path / "other", files)).info == read_table(encode_table()).info


def test_splits_come_from_a_column_or_from_two_tables(decode_dataset, read_table, tmp_path):
    rows = [(*row, split) for row, split in zip(ROWS, ["train", "Test"] * 2, strict=True)]
    by_column = read_table(encode_table("path,label,split\n", "{},{},{}\n", rows)).info
    tables = {"train.csv": encode_table(rows=ROWS[::2]), "test.csv": encode_table(rows=ROWS[1::2])}
    assert by_column.notes == []
    assert decode_dataset(write_zip(tmp_path / "zip", IMAGES | tables)).info == by_column


def test_unrelated_table_does_not_override_class_directories(decode_dataset, source):
    files = make_image_files("a", "b") | {
        "sizes.csv": b"file,width,height\na/0.png,8,8\n",
        "log.csv": b"epoch,loss\n1,2\n",
    }
    assert decode_dataset(write_zip(source, files)).info.labels == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (encode_table() + b"img/9.png,NA\n", ("labels.csv", "img/9.png (line 6)")),
        (encode_table("path,label,width\n(file),(text),(px)\n", "{},{},8\n"), ("labels.csv", "(file) (line 2)")),
        (encode_table("path,label,is_train\n", "{},{},y\n"), ("labels.csv, line 2", "'y'")),
        (encode_table() + b"img/0.png,\n", ("labels.csv, line 6", "column label")),
        (encode_table() + b"img/0.png,NA\n", ("labels.csv, line 6", "img/0.png", "café", "NA")),
        (encode_table() + b"img/0.png,tea,pot\n", ("labels.csv, line 6", "cells")),
        (encode_table().decode().encode("latin-1"), ("labels.csv, line 2", "UTF-8")),
        (encode_table("path,a,b\n", "{},{},1\n"), ("labels.csv", "--label-column")),
        (encode_table("path,label,split\n", "{},{},query\n"), ("labels.csv, line 2", "'query'")),
        (b"a,b\n1,2\n", ("labels.csv", "image paths")),
    ],
)
def test_invalid_table_is_rejected_with_its_line_number(read_table, content, expected_error):
    with assert_invalid_input(*expected_error):
        read_table(content)


@pytest.fixture(params=["absolute", "relative"])
def table_of_outside_files(request, tmp_path):
    write_directory(tmp_path / "outside", IMAGES)
    directory = tmp_path / "outside" if request.param == "absolute" else "../outside"
    return encode_table(row=f"{directory}/{{}},{{}}\n")


def test_local_table_can_reference_and_pack_external_files(
    decode_dataset, read_table, source, target, table_of_outside_files
):
    local = read_table(table_of_outside_files).info
    assert local == decode_dataset(pack_source(source / "labels.csv", target)).info == read_table(encode_table()).info


def test_uploaded_table_cannot_reference_external_files(decode_dataset, source, table_of_outside_files):
    with assert_invalid_input("labels.csv", "not found"):
        decode_dataset(write_zip(source, {"labels.csv": table_of_outside_files}))
    source.write_bytes(table_of_outside_files)
    with assert_invalid_input("dataset", "CSV", "archive"):
        decode_dataset(source)


@pytest.mark.parametrize(("on_disk", "in_table"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_paths_match_across_unicode_normalization_forms(decode_dataset, source, on_disk, in_table):
    files = make_image_files(on_disk, count=4) | {"labels.csv": encode_table().replace(b"img", in_table.encode())}
    assert decode_dataset(write_directory(source, files) / "labels.csv").info.labels == ["NA", "café"]


SHARDED = make_image_files("a", "b", count=4)


def encode_json_lines(caption=""):
    rows = ({"file_name": name, "label": f"kind {name[-5] in '01'}", "text": caption} for name in SHARDED)
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode()


@pytest.mark.parametrize(("name", "caption"), [("labels.json", ""), ("labels.jsonl", "one\N{LINE SEPARATOR}two")])
def test_json_lines_are_parsed_with_any_suffix_and_line_separator_characters(decode_dataset, source, name, caption):
    assert decode_dataset(write_directory(source, SHARDED | {name: encode_json_lines(caption)})).info.labels == [
        "kind False",
        "kind True",
    ]


def test_malformed_json_is_rejected_only_if_it_references_images(decode_dataset, source):
    assert decode_dataset(write_directory(source, SHARDED | {"settings.json": b"{// a comment\n}"})).info.labels == [
        "a",
        "b",
    ]
    with assert_invalid_input("labels.jsonl", "JSON", "line 8"):
        decode_dataset(write_directory(source, {"labels.jsonl": encode_json_lines()[:-5]}))
