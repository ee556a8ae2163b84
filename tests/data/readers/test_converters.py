"""Hugging Face, WebDataset, COCO, YAML and manifest files. Each source must have the hash of an equivalent CSV."""

import csv
import io
import json
import pickle
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from imagecodecs import jpegxl_encode
from PIL import Image
from pillow_heif import from_pillow

from cilcore.data import parallel
from cilcore.data.decode import decode, preview_source
from cilcore.data.options import ReadOptions
from cilcore.data.pack import pack_source
from cilcore.data.samples import report_progress
from tests.support.dataset_sources import (
    assert_invalid_input,
    encode_image,
    make_image_files,
    make_random_pixels,
    write_directory,
    write_npz,
    write_tar,
    write_zip,
)

NAMES = ["ant", "bee hive", "Vögel"]
SPLITS = ("train", "test")


def make_items(class_count=3, seed=0):
    """Return the (encoded image, label) pairs of each split."""
    return {
        split: [
            (encode_image(make_random_pixels(8, 8, 3, seed=(seed, count, index))), index % class_count)
            for index in range(count * class_count)
        ]
        for split, count in zip(SPLITS, (3, 2), strict=True)
    }


ITEMS = make_items()


def make_images(items=ITEMS):
    return {f"images/{split}{i}.png": image for split in items for i, (image, _) in enumerate(items[split])}


def encode_csv(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue().encode()


def make_class_list(names):
    return {"classes.csv": encode_csv(enumerate(names))}


def make_table(items=ITEMS, names=NAMES):
    rows = [(f"images/{split}{i}.png", label, split) for split in items for i, (_, label) in enumerate(items[split])]
    return make_images(items) | make_class_list(names) | {"data.csv": encode_csv([("path", "label", "split"), *rows])}


def make_manifest(items=ITEMS, names=NAMES, **options):
    rows = [(f"images/{s}{i}.png", y, s, "", names[y]) for s in items for i, (_, y) in enumerate(items[s])]
    header = ("image", "label", "split", "domain", "class_name")
    return make_images(items) | {"birds.manifest.csv": encode_csv([header, *rows], **options)}


def make_coco(items=ITEMS, names=NAMES, edit_document=lambda document: None):
    files = make_images(items)
    for split, pairs in items.items():
        document = {
            "images": [{"id": f"i{i}", "file_name": f"{split}{i}.png", "location": i % 2} for i in range(len(pairs))],
            "annotations": [{"id": i, "image_id": f"i{i}", "category_id": y} for i, (_, y) in enumerate(pairs)],
            "categories": [{"id": label, "name": name} for label, name in enumerate(names)],
        }
        edit_document(document)
        files[f"annotations/instances_{split}2021.json"] = json.dumps(document).encode()
    return files


def make_shards(items=ITEMS, names=NAMES, make_fields=lambda label: {"cls": label}, pattern="birds-{}-{:04}.tar"):
    from webdataset import TarWriter

    files = make_class_list(names)
    for split, pairs in items.items():
        for shard_index in range(2):
            with TarWriter(file := io.BytesIO(), compress="gz" if pattern.endswith("gz") else None) as writer:
                for index, (image, label) in enumerate(pairs[shard_index::2]):
                    writer.write({"__key__": f"{index:04}", "png": image, **make_fields(label)})
            files[pattern.format(split, shard_index)] = file.getvalue()
    return files


def make_yaml(items=ITEMS, names=NAMES):
    files = make_images(items) | make_class_list(names)
    for split, pairs in items.items():
        paths = [f"data/images/{split}{index}.png" for index in range(len(pairs))]
        files[f"splits/{split}.yaml"] = f"version: 1\ndata: {paths}\ntargets: {[y for _, y in pairs]}".encode()
    return files


def make_huggingface(items=ITEMS, names=NAMES, wrap_feature=lambda x: x, wrap_label=lambda x: x):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=wrap_feature(datasets.ClassLabel(names=names)))
    columns = {
        split: {"image": [{"bytes": x, "path": None} for x, _ in pairs], "label": [wrap_label(y) for _, y in pairs]}
        for split, pairs in items.items()
    }
    return datasets.DatasetDict({split: datasets.Dataset.from_dict(columns[split], features) for split in items})


def make_parquet(*arguments, pattern="data/{}-00000-of-00001.parquet", **options):
    files = {}
    for split, dataset in make_huggingface(*arguments, **options).items():
        dataset.to_parquet(file := io.BytesIO())
        files[pattern.format(split)] = file.getvalue()
    return files


@pytest.fixture
def read_files(decode_dataset, tmp_path):
    """Return a function that decodes files as a directory and as an upload, and returns the info."""

    def read(files, **options):
        source = write_directory(Path(mkdtemp(dir=tmp_path)), files)
        info = decode_dataset(source, **options).info
        upload = pack_source(source, Path(mkdtemp(dir=tmp_path)), ReadOptions(**options))
        assert decode_dataset(upload, **options).info == info
        return info

    return read


@pytest.fixture
def expected_hash(read_files):
    return read_files(make_table()).hash


@pytest.mark.slow
@settings(max_examples=3, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text("aZé中 0", min_size=1).map("c{}s".format), min_size=2, max_size=11, unique=True),
    st.integers(0, 99),
)
def test_dataset_has_one_hash_in_every_format(read_files, names, seed):
    items = make_items(len(names), seed)
    makers = (make_table, make_manifest, make_coco, make_shards, make_yaml, make_parquet)
    infos = [read_files(make_files(items, names)) for make_files in makers]
    assert len({info.hash for info in infos}) == 1
    assert (infos[0].class_names, infos[0].test_counts) == (names, [2] * len(names))


@pytest.mark.slow
class TestHuggingFace:
    def test_saved_and_cached_arrow_files_are_read(self, decode_dataset, expected_hash, tmp_path):
        import datasets

        make_huggingface().save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
        datasets.load_from_disk(tmp_path / "saved").filter(lambda label: label > 0, input_columns="label")
        assert list(tmp_path.glob("saved/*/cache-*.arrow"))
        assert decode_dataset(tmp_path / "saved").info.hash == expected_hash
        assert decode_dataset(next(tmp_path.glob("saved/test/data*.arrow"))).info.class_names == NAMES

    def test_class_label_in_a_list_or_a_struct_is_read(self, read_files, expected_hash):
        from datasets import List

        for wrap_feature, wrap_label in (
            (List, lambda y: [y]),
            (lambda x: {"fine": x}, lambda y: {"fine": y}),
            (lambda x: List({"category": x}), lambda y: [{"category": y}] * 2),
        ):
            assert read_files(make_parquet(wrap_feature=wrap_feature, wrap_label=wrap_label)).hash == expected_hash

    def test_several_labels_require_an_option(self, read_files, expected_hash):
        from datasets import List

        items = ITEMS | {"train": [*ITEMS["train"], (ITEMS["test"][0][0], 7), (ITEMS["test"][0][0], 8)]}
        files = make_parquet(items, wrap_feature=List, wrap_label=lambda y: {7: [0, 1], 8: []}.get(y, [y]))
        with assert_invalid_input("data/train-*, row 10", "--drop-multi-label"):
            read_files(files)
        assert read_files(files, drop_multi_label=True).hash == expected_hash

    def test_two_class_labels_require_an_option(self, read_files, expected_hash):
        files = make_parquet(wrap_feature=lambda x: {"a": x, "b": x}, wrap_label=lambda y: {"a": y % 2, "b": y})
        with assert_invalid_input("data/*", "--label-column"):
            read_files(files)
        assert read_files(files, label_column="label.b").hash == expected_hash

    def test_dataset_card_assigns_the_splits(self, read_files, expected_hash):
        shards = dict(zip(("a/one.parquet", "a/two.parquet"), make_parquet().values(), strict=True))
        data_files = "[{split: train, path: a/one*}, {split: test, path: [a/two.parquet]}]"
        card = f"---\nconfigs:\n- config_name: a\n  data_files: {data_files}\n"
        files = shards | {"README.md": f"{card}---\n".encode(), "birds.py": b"raise SystemExit"}
        assert read_files(files).hash == expected_hash
        card += "- config_name: b\n  data_files: [{split: train, path: b/*}]\n---\n"
        files |= {"README.md": card.encode(), "b/one.parquet": shards["a/one.parquet"]}
        with assert_invalid_input("dataset", "a, b", "--table"):
            read_files(files)
        assert read_files(files, table="a").hash == expected_hash


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"pattern": "{}/{:06}.tar.gz"}, {}),
        ({"make_fields": lambda y: {"json": {"label": y, "width": 8}, "txt": "a caption"}}, {}),
        ({"make_fields": lambda y: {"json": {"species": y}}}, {"label_column": "species"}),
        ({"make_fields": lambda y: {"txt": str(y)}}, {"label_column": "txt"}),
        ({"make_fields": lambda y: {"cls": y, "mask.png": ITEMS["test"][0][0]}}, {"image_column": "png"}),
        ({"make_fields": lambda y: {"cls": y, "pyd": pickle.dumps(y)}}, {}),
    ],
)
def test_webdataset_fields_give_the_labels(read_files, expected_hash, arguments, options):
    files = make_shards(**arguments)
    assert read_files(files, **options).hash == expected_hash
    if options:
        with assert_invalid_input("*", f"--{next(iter(options)).replace('_', '-')}"):
            read_files(files)


@pytest.mark.slow
def test_truncated_shard_is_rejected(read_files):
    files = make_shards()
    with assert_invalid_input("birds-test-0001.tar*"):
        read_files(files | {"birds-test-0001.tar": files["birds-test-0001.tar"][:3000]})


def test_unlabeled_shards_are_not_read_as_classes(read_files, tmp_path):
    shard = write_tar(tmp_path / "shard", {f"{i}.png": image for i, (image, _) in enumerate(ITEMS["test"])}, "w")
    with assert_invalid_input("00000", "--label-column"):
        read_files(dict.fromkeys(("00000.tar", "00001.tar"), shard.read_bytes()))


def test_archive_for_each_split_is_read(read_files, tmp_path):
    files = make_image_files("train/a", "train/b", "test/a", "test/b")
    splits = {s: {name.partition("/")[2]: x for name, x in files.items() if name.startswith(s)} for s in SPLITS}
    archives = {
        "data/train.zip": write_zip(tmp_path / "zip", splits["train"]).read_bytes(),
        "data/test.tar.gz": write_tar(tmp_path / "tar", splits["test"]).read_bytes(),
    }
    assert read_files(archives).hash == read_files(files).hash


@pytest.mark.parametrize(
    ("edit_document", "value"),
    [
        (lambda d: d["annotations"].append({"image_id": "i0", "category_id": 1}), "--drop-multi-label"),
        (lambda d: d["annotations"].append({"image_id": "i99", "category_id": 1}), "i99"),
        (lambda d: d["annotations"].append({"image_id": "i0", "category_id": 9}), "9"),
        (lambda d: d["images"].append(d["images"][0]), "id"),
        (lambda d: d["images"][0].update(file_name="absent.png"), "absent.png"),
        (lambda d: d["categories"][0].update(name=str(len(d["images"]))), "category 0"),
    ],
)
def test_inconsistent_coco_file_is_rejected(read_files, edit_document, value):
    with assert_invalid_input("annotations/*", value):
        read_files(make_coco(edit_document=edit_document))


def test_coco_repeated_annotations_and_unlabeled_files_are_ignored(read_files, expected_hash):
    files = make_coco(edit_document=lambda d: d["annotations"].extend(d["annotations"][:2]))
    files["annotations/image_info_test.json"] = b'{"images": [{"id": 1, "file_name": "other.png"}]}'
    assert read_files(files).hash == expected_hash


def test_table_takes_precedence_over_object_annotations(read_files, expected_hash):
    boxes = make_coco(edit_document=lambda d: d["annotations"].append({"image_id": "i0", "category_id": 1}))
    per_image_files = {name.replace(".png", ".json"): b'{"category": 1}' for name in make_images()}
    assert read_files(boxes | per_image_files | make_table()).hash == expected_hash


def test_class_directories_without_annotations_are_rejected(read_files):
    images = make_image_files("train/a", "train/b", "test/a", "test/b")
    labels = {name.replace(".png", ".cls"): name[6].encode() for name in images if name.startswith("train")}
    with assert_invalid_input("test/a", "--skip"):
        read_files(images | labels)


def test_truncated_coco_file_is_not_replaced_by_the_validation_split(read_files):
    files = make_coco(ITEMS | {"val": ITEMS["test"]})
    name = "annotations/instances_test2021.json"
    with assert_invalid_input(name, "JSON"):
        read_files(files | {name: files[name][:-5]})


def test_alternative_coco_files_require_an_option(read_files, expected_hash):
    files = make_coco()
    files["annotations/train_mini.json"] = files["annotations/instances_train2021.json"]
    with assert_invalid_input("dataset", "--table"):
        read_files(files)
    assert read_files(files, table="instances_*").hash == expected_hash


def test_yaml_aliases_are_expanded_up_to_a_limit(read_files):
    images = make_image_files("a", "b")
    text = f"version: 2\ntrain: [&first a/0.png, *first, b/0.png]\ntest: {['a/1.png', 'b/1.png', 'b/2.png']}\n"
    assert read_files(images | {"lists.yaml": text.encode()}).test_counts == [1, 2]
    text += "k0: &k0 [x]\n" + "".join(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]\n" for i in range(40))
    with assert_invalid_input("lists.yaml", "aliases"):
        read_files(images | {"lists.yaml": text.encode()})


def test_manifest_overrides_other_files(read_files, expected_hash):
    files = make_manifest(delimiter=";") | {"test.txt": b"images/train0.png 2\n"}
    assert read_files(files).hash == expected_hash


@pytest.mark.parametrize(
    "row",
    [
        "absent.png,0,train",
        "images/test0.png,,test",
        "images/test0.png,0",
        "images/test0.png,0,query",
        "images/test0.png,0,test,,wasp",
        "images/test0.png,1,test",
    ],
)
def test_invalid_manifest_row_is_rejected_with_its_line(read_files, row):
    files = make_manifest()
    with assert_invalid_input("birds.manifest.csv, line 17"):
        read_files(files | {"birds.manifest.csv": files["birds.manifest.csv"] + row.encode()})


@pytest.mark.parametrize(
    "write_source",
    [
        lambda path: write_directory(path, make_coco()),
        lambda path: write_directory(path, make_image_files("007", "=b")),
        lambda path: write_tar(path, make_table()),
        lambda path: write_npz(path, x=make_random_pixels(8, 9, 10), y=np.arange(8) % 2, class_names=NAMES[:2]),
    ],
)
def test_saved_manifest_has_the_hash_of_its_source(decode_dataset, source, target, tmp_path, write_source):
    manifest_path = tmp_path / "output" / "saved.manifest.csv"
    preview_source(write_source(source), ReadOptions(), manifest_path=manifest_path)
    expected = decode_dataset(source).info.hash
    assert decode_dataset(manifest_path).info.hash == expected
    assert decode_dataset(pack_source(manifest_path, target)).info.hash == expected
    with assert_invalid_input("save_manifest"):
        preview_source(source, ReadOptions(), manifest_path=manifest_path)


def encode_photo(pixels, format, **options):
    if format == "HEIF":
        from_pillow(Image.fromarray(pixels)).save(file := io.BytesIO(), **options)
        return file.getvalue()
    return jpegxl_encode(pixels) if format == "JXL" else encode_image(pixels, format, **options)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "JXL", "JPEG2000", "BMP", "GIF", "TIFF"])
def test_image_format_is_detected_by_content(decode_dataset, source, target, format):
    pixels = np.full((16, 16, 3), (200, 30, 90), np.uint8)
    content = encode_photo(pixels, format)
    files = {f"{label}/{name}": content for label in "ab" for name in ("1.png", "2", "3.php")}
    decoded = decode_dataset(pack_source(write_directory(source, files | {"a/notes": b"BMW"}), target))
    assert (decoded.info.train_counts, decoded.info.test_counts) == ([2, 2], [1, 1])
    assert np.abs(decoded.load_images("train") - np.array([200, 30, 90])).max() < 8


def make_exif(orientation, *extra_entries):
    entries = [b"\x12\x01\x03\0\x01\0\0\0" + bytes([orientation, 0, 0, 0]), *extra_entries]
    return b"Exif\0\0II*\0\x08\0\0\0" + bytes([len(entries), 0]) + b"".join(entries) + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("format", "options", "expected_shape"),
    [
        ("PNG", {"icc_profile": bytes(3 * 2**20)}, (16, 32)),
        ("JPEG", {"icc_profile": bytes(3 * 2**20)}, (16, 32)),
        *((format, {"exif": b"Exif\0\0corrupt"}, (16, 32)) for format in ("JPEG", "PNG", "WEBP")),
        ("JPEG", {"exif": make_exif(6, b"\x1a\x01\x02\0\x04\0\0\0abc\0")}, (32, 16)),
        *((format, {"exif": make_exif(6)}, (32, 16)) for format in ("HEIF", "AVIF", "WEBP")),
    ],
)
def test_photo_metadata_affects_only_the_orientation(decode_dataset, source, format, options, expected_shape):
    content = encode_photo(make_random_pixels(16, 32, 3), format, **options)
    files = {f"{label}/{index}.jpg": content for label in "ab" for index in range(2)}
    assert decode_dataset(write_zip(source, files)).info.shape[:2] == expected_shape


@pytest.mark.slow
def test_worker_processes_give_the_same_dataset_and_errors(expected_hash, monkeypatch, source, target):
    monkeypatch.setattr(parallel, "MIN_PROCESS_TASK_COUNT", 0)
    monkeypatch.setattr(parallel, "count_cpu_cores", lambda: 2)
    updates = []
    files = make_table()
    assert decode(write_zip(source, files), target, progress=lambda *x: updates.append(x)).hash == expected_hash
    assert updates == [(0, 15), (7, 15), (15, 15)]
    with assert_invalid_input("images/test0.png"):
        decode(write_zip(source, files | {"images/test0.png": files["images/test0.png"][:80]}), target)


@pytest.mark.parametrize("make_files", [make_shards, pytest.param(make_parquet, marks=pytest.mark.slow)])
def test_listing_reports_the_file_count(monkeypatch, source, target, make_files):
    for module in ("samples", "readers.tree"):
        monkeypatch.setattr(f"cilcore.data.{module}.LISTING_REPORT_INTERVAL", 5)
    updates = []
    progress = partial(report_progress, lambda *update: updates.append(update), "Decoding")
    decode(write_zip(source, make_files()), target, progress=progress)
    assert updates[:2] == [("Listed 5 files", 0, 5), ("Listed 10 files", 0, 10)]
    assert updates[-1] == ("Decoding", 15, 15)
