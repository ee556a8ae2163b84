import unicodedata

import numpy as np
import pytest

from cilcore.data.pack import pack_source
from tests.support.dataset_sources import (
    CONTAINER_WRITERS,
    assert_invalid_input,
    encode_image,
    make_image_files,
    make_random_pixels,
    make_tiny_imagenet,
    write_directory,
    write_zip,
)


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
def test_wrappers_ignored_files_order_and_unicode_form_do_not_change_the_info(decode_dataset, source, tmp_path, write):
    plain = make_image_files("crème brûlée", "dog")
    wrapped = {
        unicodedata.normalize("NFD", f"my data/v2/{name.replace('.png', ' é.PNG')}"): content
        for name, content in reversed(plain.items())
    }
    ignored_files = [
        "__MACOSX/my data/._0.png",
        "my data/v2/.DS_Store",
        "my data/v2/dog/._0.png",
        "my data/v2/dog/Thumbs.db",
    ]
    info = decode_dataset(write(source, wrapped | dict.fromkeys(ignored_files, b"junk"))).info
    assert info == decode_dataset(write_directory(tmp_path / "plain", plain)).info
    assert (info.labels, info.train_counts, info.test_counts) == (["crème brûlée", "dog"], [2, 2], [1, 1])


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Train", "val"), ("all/training", "all/validation"), ("seg_train/seg_train", "seg_test/x")],
)
def test_split_directories_define_the_splits(decode_dataset, source, train, test):
    files = make_image_files(f"{train}/a", f"{train}/b/deeper", f"{test}/a", f"{test}/b")
    info = decode_dataset(write_zip(source, files)).info
    assert (info.labels, info.train_counts, info.test_counts, info.notes) == (["a", "b"], [3, 3], [3, 3], [])


def test_test_split_takes_precedence_over_val(decode_dataset, source):
    decoded = decode_dataset(
        write_zip(
            source,
            make_image_files("train/a", "train/b", "val/a", "val/b") | make_image_files("test/a", "test/b", count=1),
        )
    )
    assert (decoded.info.train_counts, decoded.info.test_counts) == ([3, 3], [1, 1])
    assert "Validation images left out, as there is a test split: 6" in decoded.notes


@pytest.mark.parametrize("test", ["test", "test/images"])
def test_unlabeled_test_directory_is_excluded_and_reported(decode_dataset, source, test):
    decoded = decode_dataset(write_zip(source, make_image_files("train/a", "train/b", "val/a", "val/b", test)))
    assert decoded.info.test_counts == [3, 3]
    assert f"not labelled images: 3 ({test}/0.png" in decoded.notes


@pytest.mark.parametrize(
    ("directories", "labels"),
    [(["10", "9"], [9, 10]), (["007", "7"], ["007", "7"]), (["train", "bus", "test"], ["bus", "test", "train"])],
)
def test_directory_names_become_labels(decode_dataset, source, directories, labels):
    assert decode_dataset(write_zip(source, make_image_files(*directories))).info.labels == labels


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        (make_image_files("x/a", "x/b") | {"x/c/": b""}, ("dataset", "class directory x/c")),
        (make_image_files("a") | {"b/notes.txt": b""}, ("dataset", "class directory b")),
        (make_image_files("train/a", "train/b", "test/a"), ("dataset", "test images", "class b")),
        (make_image_files("train", "test"), ("dataset", "test, train", "splits")),
        (make_image_files("a"), ("dataset", "two classes", "found a")),
        ({"1.png": b""}, ("dataset", "no image directories", "1.png")),
        (
            make_image_files("a", "b") | {"a/x.jpg": b"", "b/y.jpg": b"<html>"},
            ("a/x.jpg", "corrupt", "b/y.jpg"),
        ),
        (
            make_image_files("a", "b") | {"a/cut.png": encode_image(make_random_pixels(8, 8, 3))[:100]},
            ("a/cut.png", "corrupt"),
        ),
    ],
)
def test_invalid_layout_is_rejected(decode_dataset, source, write, files, expected_error):
    with assert_invalid_input(*expected_error):
        decode_dataset(write(source, files))


def test_symlinks_are_followed_and_cycles_are_rejected(decode_dataset, source, tmp_path):
    external = write_directory(tmp_path / "external", make_image_files("b"))
    write_directory(source, make_image_files("a")).joinpath("b").symlink_to(external / "b")
    assert decode_dataset(source).info.labels == ["a", "b"]
    (source / "a/loop").symlink_to(source)
    with assert_invalid_input("*/a/loop", "link"):
        decode_dataset(source)


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
def test_tiny_imagenet_is_tested_on_val(decode_dataset, source, write):
    decoded = decode_dataset(write(source, make_tiny_imagenet()))
    info = decoded.info
    assert (info.labels, info.class_names) == (["n01", "n02"], ["bullfrog", "Egyptian cat"])
    assert (info.train_counts, info.test_counts) == ([3, 3], [1, 2])
    assert (
        encode_image(np.array(decoded.load_images("test", "n01")[0])) == make_tiny_imagenet()["tiny/val/images/1.png"]
    )


@pytest.mark.parametrize("files", [make_tiny_imagenet(), make_image_files("é", "b") | {"b/film.mov": b"long"}])
def test_packed_directory_decodes_like_the_directory(decode_dataset, source, target, files):
    packed = pack_source(write_directory(source, files), target)
    assert decode_dataset(packed).info == decode_dataset(source).info
    assert pack_source(packed, target) == packed


def test_packing_preserves_empty_class_directories(decode_dataset, source, target):
    with assert_invalid_input("dataset", "class directory c"):
        decode_dataset(pack_source(write_directory(source, make_image_files("a", "b") | {"c/": b""}), target))


def test_missing_source_is_rejected(decode_dataset, source, target):
    for attempt in (lambda: decode_dataset(source), lambda: pack_source(source, target)):
        with assert_invalid_input("*/source", "no such file"):
            attempt()
