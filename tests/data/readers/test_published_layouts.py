"""Layouts of public datasets. Each image's pixels encode its class and split, which exposes a wrong match."""

import io
import json
from copy import deepcopy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cilcore.data.decode import preview_source
from cilcore.data.options import ReadOptions
from cilcore.data.pack import pack_source
from cilcore.data.readers.tables import sidecar_files
from cilcore.data.readers.tables.formats import iter_matlab_grids
from tests.support.dataset_sources import assert_invalid_input, encode_image, encode_mat, write_directory, write_tar

NAMES = ["ant", "bee hive", "cat"]
ITEMS = [
    {
        "c": c,
        "c1": c + 1,
        "name": name,
        "word": name[:3],
        "i": i,
        "n": 6 * c + i + 1,
        "test": int(i > 3),
        "train": int(i < 4),
        "split": "test" if i > 3 else "train",
    }
    for c, name in enumerate(NAMES)
    for i in range(6)
]
TRAIN, TEST = ([item for item in ITEMS if item["split"] == split] for split in ("train", "test"))
DECOY_IMAGE = encode_image(np.full((8, 8), 255, np.uint8))


def make_pixels(item):
    image = np.full((8, 8), item["n"], np.uint8)
    image[0, :2] = item["c"], item["test"]
    return image


def make_images(pattern, items=ITEMS):
    return {pattern.format(**item): encode_image(make_pixels(item)) for item in items}


def make_decoy_images(pattern, items=ITEMS):
    """Return images that must not appear in the dataset."""
    return {pattern.format(**item): DECOY_IMAGE for item in items}


def encode_lines(row, items=ITEMS, header=""):
    return (header + "".join(row.format(**item) + "\n" for item in items)).encode()


def make_split_lists(name, row, header=""):
    return {
        name.format("train"): encode_lines(row, TRAIN, header),
        name.format("test"): encode_lines(row, TEST, header),
    }


def save_to_bytes(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def make_arrays(items):
    return np.stack([make_pixels(item) for item in items]), np.array([item["c"] for item in items])


def encode_parquet(items, features=None, **columns):
    cells = {"image": [{"bytes": encode_image(make_pixels(item)), "path": None} for item in items]}
    table = pa.table(cells | {key: [item.get(field, field) for item in items] for key, field in columns.items()})
    metadata = {"info": {"features": {key: {"names": NAMES, "_type": "ClassLabel"} for key in features or ()}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), file := io.BytesIO())
    return file.getvalue()


def encode_structs(fields, rows):
    return encode_mat(annotations=np.array(rows, dtype=[(field, "O") for field in fields]))


def make_column(pattern, items):
    return np.array([[pattern.format(**item)] for item in items], dtype=object)


CLASSES = ITEMS[::6]
CLASS_DIRECTORIES = make_images("{name}/{n}.png")
CUB = make_images("CUB/images/00{c1}.{word}/b_{n}.png") | {
    "CUB/images.txt": encode_lines("{n} 00{c1}.{word}/b_{n}.png"),
    "CUB/image_class_labels.txt": encode_lines("{n} {c1}"),
    "CUB/train_test_split.txt": encode_lines("{n} {train}"),
    "CUB/bounding_boxes.txt": encode_lines("{n} 1.0 2.0 3.0 4.0"),
    "CUB/classes.txt": encode_lines("{c1} {name}", CLASSES),
    "CUB/parts/part_locs.txt": encode_lines("{n} 1 0.0 0.0 0"),
    "attributes.txt": b"1 has_bill_shape::curved\n2 has_bill_shape::dagger\n",
}
DOMAINS = make_images("art/{name}/{n}.png", ITEMS[::2]) | make_images("real/{name}/{n}.png", ITEMS[1::2])
PETS = (
    make_images("images/{word}_{i}.jpg")
    | make_decoy_images("annotations/trimaps/{word}_{i}.png")
    | {
        "annotations/list.txt": encode_lines(
            "{word}_{i} {c1} 1 {c1}", header="#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37\n"
        ),
        "annotations/trainval.txt": encode_lines("{word}_{i} {c1} 1 {c1}", TRAIN),
        "annotations/test.txt": encode_lines("{word}_{i} {c1} 1 {c1}", TEST),
    }
)
SPLIT_DIRECTORIES = make_images("{split}/{word}/{n}.png")
SUBSET = (
    SPLIT_DIRECTORIES
    | make_decoy_images("{split}/zebra/{n}.png")
    | make_split_lists("{}_100.txt", "{split}/{word}/{n}.png {c}")
)

# Layouts that define a split, as (files, options, expected class names).
SPLIT = {
    "cub": (CUB, {}, NAMES),
    "cub with masks": (CUB | make_decoy_images("CUB/segmentations/00{c1}.{word}/b_{n}.png"), {}, NAMES),
    "cars": (
        {
            f"cars_{split}/{number}.jpg": encode_image(make_pixels(item))
            for split, items in (("train", TRAIN), ("test", TEST))
            for number, item in enumerate(items)
        }
        | {
            "devkit/cars_train_annos.mat": encode_structs(
                ["bbox_x1", "class", "fname"], [(9, item["c1"], f"{n}.jpg") for n, item in enumerate(TRAIN)]
            ),
            "devkit/cars_test_annos.mat": encode_structs(["bbox_x1", "fname"], [(9, f"{n}.jpg") for n in range(6)]),
            "cars_test_annos_withlabels.mat": encode_structs(
                ["class", "fname"], [(item["c1"], f"{n}.jpg") for n, item in enumerate(TEST)]
            ),
        },
        {},
        [1, 2, 3],
    ),
    "cars in one file": (
        make_images("car_ims/{n}.jpg")
        | {
            "cars_annos.mat": encode_structs(
                ["relative_im_path", "class", "test"],
                [(f"car_ims/{item['n']}.jpg", item["c1"], item["test"]) for item in ITEMS],
            )
        },
        {},
        [1, 2, 3],
    ),
    "dogs": (
        make_images("Images/{name}/{n}.jpg")
        | {
            f"{name}_list.mat": encode_mat(
                file_list=make_column("{name}/{n}.jpg", items),
                annotation_list=make_column("{name}/{n}", items),
                labels=[[item["c1"]] for item in items],
            )
            for name, items in (("file", ITEMS), ("train", TRAIN), ("test", TEST))
        },
        {},
        [1, 2, 3],
    ),
    "domainnet": (
        make_images("real/{name}/{n}.png") | make_split_lists("real_{}.txt", "real/{name}/{n}.png {c}"),
        {},
        NAMES,
    ),
    "one domain": (
        make_images("real/{name}/{n}.png")
        | make_decoy_images("art/{name}/{n}.png")
        | make_split_lists("real_{}.txt", "real/{name}/{n}.png {c}")
        | make_split_lists("art_{}.txt", "art/{name}/{n}.png {c}"),
        {"table": "real_*"},
        NAMES,
    ),
    "a domain to test on": (
        make_images("photo/{name}/{n}.png", TRAIN) | make_images("sketch/{name}/{n}.png", TEST),
        {"split": ["photo=train", "sketch=test"]},
        NAMES,
    ),
    "another machine's paths": (
        make_images("Art/{name}/{i}.jpg") | make_split_lists("lists/{}.txt", "/home/me/office/Art/{name}/{i}.jpg {c}"),
        {},
        NAMES,
    ),
    "windows paths": (
        make_images("{name}/{i}.jpg") | make_split_lists("{}.csv", "D:\\data\\{name}\\{i}.JPG,{name}"),
        {},
        NAMES,
    ),
    "facil": (make_images("{split}/s{n}.jpg") | make_split_lists("{}.txt", "{split}/s{n}.jpg {c}"), {}, [0, 1, 2]),
    "podnet": (SUBSET, {}, ["ant", "bee", "cat"]),
    "label first": (make_images("img/{n}.jpg") | make_split_lists("{}.lst", "{c}\timg/{n}.jpg"), {}, [0, 1, 2]),
    "only a test list": (CLASS_DIRECTORIES | {"testing_list.txt": encode_lines("{name}/{n}.png", TEST)}, {}, NAMES),
    "only a test list, numbered": (
        CLASS_DIRECTORIES | {"test.txt": encode_lines("{name}/{n}.png {c}", TEST)},
        {},
        NAMES,
    ),
    "food": (
        make_images("food/images/{word}/{n}.jpg")
        | make_split_lists("food/meta/{}.txt", "{word}/{n}")
        | {
            "food/meta/classes.txt": encode_lines("{word}", CLASSES),
            "food/meta/train.json": json.dumps(
                {c["word"]: [f"{c['word']}/{i['n']}" for i in TRAIN if i["c"] == c["c"]] for c in CLASSES}
            ).encode(),
        },
        {},
        ["ant", "bee", "cat"],
    ),
    "sun": (
        make_images("SUN/{word[0]}/{word}/sun_{n}.jpg")
        | {
            "Training_01.txt": encode_lines("/{word[0]}/{word}/sun_{n}.jpg", TRAIN),
            "Testing_01.txt": encode_lines("/{word[0]}/{word}/sun_{n}.jpg", TEST),
        },
        {},
        ["a", "b", "c"],
    ),
    "pets": (PETS, {"label_column": 2}, [1, 2, 3]),
    "aircraft": (
        make_images("data/images/00{n}.jpg")
        | make_split_lists("data/images_variant_{}.txt", "00{n} {name}")
        | make_split_lists("data/images_maker_{}.txt", "00{n} x"),
        {"table": "*variant*"},
        NAMES,
    ),
    "coop": (
        make_images("jpg/i{n}.jpg")
        | {
            "split_zhou.json": json.dumps(
                {
                    split: [[f"i{item['n']}.jpg", item["c"], item["name"]] for item in items]
                    for split, items in (("train", TRAIN), ("test", TEST))
                }
            ).encode()
        },
        {},
        NAMES,
    ),
    "inaturalist": (
        CLASS_DIRECTORIES
        | {
            f"{split}.json": json.dumps(
                {
                    "info": {"year": 2021},
                    "images": [{"id": i["n"], "width": 8, "file_name": f"{i['name']}/{i['n']}.png"} for i in items],
                    "annotations": [{"image_id": i["n"], "category_id": i["c"]} for i in items],
                }
            ).encode()
            for split, items in (("train", TRAIN), ("val", TEST))
        },
        {},
        NAMES,
    ),
    "gtsrb": (
        make_images("Final_Training/Images/0000{c}/0_{i}.png", TRAIN)
        | make_images("Final_Test/Images/{n}.png", TEST)
        | {
            f"Final_Training/Images/0000{c}/GT-0000{c}.csv": encode_lines(
                "0_{i}.png;8;{c}", TRAIN[4 * c : 4 * c + 4], "Filename;Width;ClassId\n"
            )
            for c in range(3)
        }
        | {"GT-final_test.csv": encode_lines("{n}.png;8;{c}", TEST, "Filename;Width;ClassId\n")},
        {},
        [0, 1, 2],
    ),
    "gtsrb on kaggle": (
        make_images("train/{c}/{n}.png", TRAIN)
        | make_images("test/{n}.png", TEST)
        | make_decoy_images("Meta/{c}.png")
        | {
            "Train.csv": encode_lines("8,{c},Train/{c}/{n}.png", TRAIN, "Width,ClassId,Path\n"),
            "Test.csv": encode_lines("8,{c},Test/{n}.png", TEST, "Width,ClassId,Path\n"),
            "Meta.csv": encode_lines("Meta/{c}.png,{c},1", CLASSES, "Path,ClassId,ShapeId\n"),
        },
        {},
        [0, 1, 2],
    ),
    "lists in folders": (CLASS_DIRECTORIES | make_split_lists("splits/{}/list.txt", "{name}/{n}.png {c}"), {}, NAMES),
    "a partition": (
        make_images("{word}/a{n}.png") | {"list_eval_partition.txt": encode_lines("a{n}.png {test}")},
        {"split": ["0=train", "1=test"]},
        ["ant", "bee", "cat"],
    ),
    "roboflow": (
        make_images("{split}/{n}.jpg")
        | {
            f"{split}/_classes.csv": b"filename, ant, bee hive, cat\n"
            + "".join(f"{i['n']}.jpg, {', '.join(str(int(i['c'] == c)) for c in range(3))}\n" for i in items).encode()
            for split, items in (("train", TRAIN), ("test", TEST))
        },
        {},
        NAMES,
    ),
    "a flag": (
        make_images("x/{n}.png") | {"a.csv": encode_lines("x/{n}.png,{name},{test}", header="path,label,is_valid\n")},
        {},
        NAMES,
    ),
    "a flag beside folders": (
        CLASS_DIRECTORIES | {"a.csv": encode_lines("{n}.png,{train}", header="file,is_training_img\n")},
        {},
        NAMES,
    ),
    "a split under any header": (
        CLASS_DIRECTORIES
        | {"a.csv": encode_lines("{name}/{n}.png,{name},{split}", header="filepaths,labels,data set\n")},
        {},
        NAMES,
    ),
    "a numbered split": (
        make_images("x/{n}.png") | {"a.csv": encode_lines("x/{n}.png,{c},{test}", header="img,y,split\n")},
        {"split": ["0=train", "1=test"]},
        [0, 1, 2],
    ),
    "splits within classes": (make_images("{name}/{split}/{n}.png"), {}, NAMES),
    "splits within domains": (
        make_images("art/{split}/{name}/{n}.png") | make_decoy_images("real/{split}/{name}/{n}.png"),
        {"skip": "real"},
        NAMES,
    ),
    "imagefolder": (
        make_images("{split}/{n}.png")
        | {
            f"{split}/metadata.jsonl": encode_lines('{{"file_name": "{n}.png", "label": "{name}"}}', items)
            for split, items in (("train", TRAIN), ("test", TEST))
        },
        {},
        NAMES,
    ),
    "some classes": (
        SPLIT_DIRECTORIES | make_decoy_images("{split}/zebra/{n}.png") | {"in100.txt": encode_lines("{word}", CLASSES)},
        {"table": "in100.txt"},
        ["ant", "bee", "cat"],
    ),
    "medmnist": (
        {
            "path.npz": save_to_bytes(
                np.savez,
                **{
                    f"{split}_{key}": values
                    for split, items in (("train", TRAIN), ("val", TRAIN), ("test", TEST))
                    for key, values in (("images", make_arrays(items)[0]), ("labels", make_arrays(items)[1][:, None]))
                },
            )
        },
        {},
        [0, 1, 2],
    ),
    "an npz for each split": (
        {
            f"{split}.npz": save_to_bytes(np.savez, data=make_arrays(items)[0], targets=make_arrays(items)[1])
            for split, items in (("train", TRAIN), ("val", TEST))
        },
        {},
        [0, 1, 2],
    ),
    "unnamed arrays, one-hot": (
        {
            f"{split}.npz": save_to_bytes(np.savez, make_arrays(items)[0], np.eye(3)[make_arrays(items)[1]])
            for split, items in (("train", TRAIN), ("test", TEST))
        },
        {},
        [0, 1, 2],
    ),
    "kuzushiji": (
        {
            f"k49-{split}-{key}.npz": save_to_bytes(np.savez, values)
            for split, items in (("train", TRAIN), ("test", TEST))
            for key, values in zip(("imgs", "labels"), make_arrays(items), strict=True)
        },
        {},
        [0, 1, 2],
    ),
    "npy files": (
        {
            f"data/{split}{key}.npy": save_to_bytes(np.save, values)
            for split, items in (("train", TRAIN), ("test", TEST))
            for key, values in zip("XY", make_arrays(items), strict=True)
        },
        {},
        [0, 1, 2],
    ),
    "parquet": (
        {
            "data/train-00000-of-00002-1359597a978bc4fa.parquet": encode_parquet(TRAIN[:5], ["label"], label="c"),
            "data/train-00001-of-00002-70d52db3c749a935.parquet": encode_parquet(TRAIN[5:], ["label"], label="c"),
            "data/valid-00000-of-00001.parquet": encode_parquet(TEST, ["label"], label="c"),
            "data/test-00000-of-00001.parquet": encode_parquet(TEST[:2], ["label"], label=-1),
            "README.md": b"",
        },
        {},
        NAMES,
    ),
    "parquet of fine labels": (
        {
            f"default/{split}/0000.parquet": encode_parquet(
                items, ["fine_label", "coarse_label"], coarse_label=0, fine_label="c"
            )
            for split, items in (("train", TRAIN), ("test", TEST))
        },
        {},
        NAMES,
    ),
    "parquet with captions": (
        {"all.parquet": encode_parquet(ITEMS, ["bird"], text="word", bird="c", width=8, split="split")},
        {},
        NAMES,
    ),
}
UNSPLIT = {
    "office-home": (DOMAINS, {"class_level": 2}, NAMES),
    "office-31": (
        {name.replace("/", "/images/", 1): content for name, content in DOMAINS.items()},
        {"class_level": 2},
        NAMES,
    ),
    "sessions": (make_images("{name}/{split[1]}/{n}.png"), {"class_level": 1}, NAMES),
    "masks": (
        make_images("images/{name}/{n}.png") | make_decoy_images("masks/{name}/{n}.png"),
        {"skip": "masks"},
        NAMES,
    ),
    "kaggle ids": (
        make_images("train/{n}.png")
        | make_decoy_images("test/{n}.png")
        | {
            "trainLabels.csv": encode_lines("{n},{name}", header="id,label\n"),
            "sampleSubmission.csv": encode_lines("{n},cat", header="id,label\n"),
        },
        {},
        NAMES,
    ),
    "kaggle with a test table": (
        make_images("train_images/a{n}.png")
        | make_decoy_images("test_images/b{n}.png")
        | {
            "train.csv": encode_lines("a{n},{c}", header="id_code,diagnosis\n"),
            "test.csv": encode_lines("b{n}", header="id_code\n"),
        },
        {},
        [0, 1, 2],
    ),
    "ham": (
        make_images("part_{test}/ISIC_{n}.jpg")
        | {"metadata.csv": encode_lines("H{c},ISIC_{n},{name},{i}", header="lesion_id,image_id,dx,age\n")},
        {"label_column": "dx"},
        NAMES,
    ),
    "captions": (
        CLASS_DIRECTORIES
        | {"metadata.csv": encode_lines("{name}/{n}.png,taken in {split} light", header="file_name,text\n")},
        {},
        NAMES,
    ),
    "a log and boxes": (
        CLASS_DIRECTORIES
        | {
            "log.csv": encode_lines("{n},0.{n}", header="epoch,loss\n"),
            "ant/1.txt": b"1 0.5 0.5 0.1 0.1\n",
            "LICENSE.txt": b'Do "as you like,\nwith a cat.\n',
            "x.json": b"{",
        },
        {},
        NAMES,
    ),
    "a column of masks": (
        make_images("x/{n}.png")
        | make_decoy_images("m/{n}.png")
        | {"a.csv": encode_lines("m/{n}.png,x/{n}.png,{name}", header="mask,image,label\n")},
        {},
        NAMES,
    ),
    "imagenet-r": (
        {"test/test-00000-of-00001.parquet": encode_parquet(ITEMS, wnid="word", class_name="name")},
        {},
        NAMES,
    ),
}


@pytest.fixture
def cached_matlab_reader(monkeypatch):
    """Start the MATLAB subprocess only once for equal files, because a test decodes its source three times."""
    grids_by_content = {}

    def read_grids(tree, names, temporary_directory):
        key = tuple((name, tree.read(name)) for name in names)
        if key not in grids_by_content:
            grids_by_content[key] = list(iter_matlab_grids(tree, names, temporary_directory))
        return deepcopy(grids_by_content[key])

    monkeypatch.setattr(sidecar_files, "iter_matlab_grids", read_grids)


def mark_matlab_case(case, files):
    """Mark a case with .mat files as slow, because they are parsed in a subprocess."""
    return pytest.param(case, marks=[pytest.mark.slow] if any(name.endswith(".mat") for name in files) else [])


@pytest.mark.usefixtures("cached_matlab_reader")
@pytest.mark.parametrize("case", [mark_matlab_case(case, files) for case, (files, _, _) in (SPLIT | UNSPLIT).items()])
def test_every_image_gets_its_class_and_split(decode_dataset, source, target, case):
    files, options, classes = (SPLIT | UNSPLIT)[case]
    decoded = decode_dataset(write_directory(source, files), **options)
    info = decoded.info
    assert (info.class_names or info.labels) == classes
    assert (info.train_counts, info.test_counts) == (([4] * 3, [2] * 3) if case in SPLIT else ([5] * 3, [1] * 3))
    for number, label in enumerate(info.labels):
        for is_test, split in enumerate(("train", "test")):
            marks = decoded.load_images(split, label)[:, 0, :2, 0]
            assert set(marks[:, 0]) == {number}
            assert case in UNSPLIT or set(marks[:, 1]) == {is_test}
    assert decode_dataset(pack_source(source, target, ReadOptions(**options)), **options).info == info
    actual_preview = preview_source(source, ReadOptions(**options))
    assert (actual_preview.labels, actual_preview.train_counts, actual_preview.notes) == (
        info.labels,
        info.train_counts,
        info.notes,
    )
    assert ("fixed draw" in actual_preview.split_from) == (case in UNSPLIT)


@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        (DOMAINS, ("dataset", "art, real (--class-level 1)", "ant, bee hive, cat (--class-level 2)", "--domain-level")),
        (SPLIT["splits within domains"][0], ("dataset", "--class-level")),
        (UNSPLIT["masks"][0], ("dataset", "--skip 'masks'")),
        (
            make_images("{name}/images/{n}.png") | make_decoy_images("{name}/masks/{n}.png"),
            ("dataset", "--skip 'masks'"),
        ),
        (CLASS_DIRECTORIES | make_decoy_images("{name}/{n}_mask.png"), ("ant/1_mask", "--skip '*_mask*'")),
        (
            CUB | {"CUB/train_test_split.txt": encode_lines("{n} {train}", ITEMS[1:])},
            ("CUB/train_test_split.txt", "split"),
        ),
        (make_images("train/{name}/{n}.png") | make_images("query/{name}/{n}.png"), ("query", "--split 'query=test'")),
        (
            make_images("{word}/{n}.png") | {"all.txt": encode_lines("{word}/{n}.png {c} {train}")},
            ("all.txt", "column 3"),
        ),
        (CLASS_DIRECTORIES | {"test_list": encode_lines("{name}/{n}.png", TEST)}, ("test_list", "split")),
        (
            {"a.npz": save_to_bytes(np.savez, x=make_arrays(ITEMS)[0], y=make_arrays(ITEMS)[1], test_idx=[1])},
            ("a.npz:test_idx", "split"),
        ),
        (
            {
                f"path_{side}.npz": save_to_bytes(np.savez, make_arrays(ITEMS)[0][:, :side], make_arrays(ITEMS)[1])
                for side in (4, 8)
            },
            ("dataset", "path_4.npz", "path_8.npz"),
        ),
        (
            CLASS_DIRECTORIES | {"a.csv": encode_lines("{n}.png,{train}", header="file,is_train\n") + b"1.png,?\n"},
            ("a.csv, line 20", "'?'", "--split"),
        ),
        (PETS, ("annotations/*.txt", "no column", "--label-column")),
        (UNSPLIT["ham"][0], ("metadata.csv", "lesion_id, dx", "--label-column")),
        (SPLIT["aircraft"][0], ("data/images_variant_*", "two labels", "--table")),
        (SPLIT["a numbered split"][0], ("a.csv, line 2", "'0'", "--split")),
        (SPLIT["some classes"][0], ("in100.txt", "classes", "--table")),
        (
            CLASS_DIRECTORIES | {"clean.txt": encode_lines("{name}/{n}.png", TRAIN)},
            ("clean.txt", "images", "--table"),
        ),
        (
            CLASS_DIRECTORIES | {"a.csv": encode_lines("{name}/{n}.png,{i}", header="file,camera\n")},
            ("a.csv", "camera", "--label-column"),
        ),
        (
            SUBSET | {"train_10.txt": encode_lines("train/{word}/{n}.png {c}", TRAIN[:8])},
            ("dataset", "train_10.txt", "train_100.txt", "--table"),
        ),
        (
            CLASS_DIRECTORIES
            | make_split_lists("{}1.txt", "{name}/{n}.png")
            | {"test2.txt": encode_lines("{name}/{n}.png", TRAIN)},
            ("train1.txt, line 1", "two splits", "--table"),
        ),
        (
            CLASS_DIRECTORIES | {"test.txt": b"ant/99\n" + encode_lines("{name}/{n}", TEST)},
            ("test.txt", "ant/99 (line 1)"),
        ),
        (
            make_images("{name}/{i}.png") | {"test.txt": b"4.png\n5.png\n"},
            ("test.txt, line 1", "ant/4.png", "cat/4.png"),
        ),
        (
            make_images("train/{name}/{i}.png") | make_split_lists("{}.txt", "{split}/{name}/0.png"),
            ("train.txt, line 1", "two splits"),
        ),
        (CLASS_DIRECTORIES | {"train.mat": b"MATLAB 5.0" + bytes(200)}, ("train.mat", "corrupt", "--skip")),
        (CLASS_DIRECTORIES | {"split.xlsx": b"PK"}, ("split.xlsx", "CSV", "--skip")),
        (make_images("jpg/{n}.jpg") | {"imagelabels.mat": encode_mat(labels=[1, 2])}, ("dataset", "imagelabels.mat")),
        (
            {f"{name}mnist.npz": save_to_bytes(np.savez, *make_arrays(ITEMS)) for name in ("path", "blood")},
            ("dataset", "bloodmnist.npz", "pathmnist.npz", "--skip"),
        ),
        (
            {f"{name}/train.parquet": encode_parquet(ITEMS, label="c") for name in ("art", "real")},
            ("dataset", "art/train.parquet", "real/train.parquet", "--table"),
        ),
        ({"train.parquet": b"version https://git-lfs"}, ("train.parquet", "Git LFS")),
        ({"train.parquet": encode_parquet(ITEMS, text="name")}, ("train.parquet", "no column", "--label-column")),
        (
            {"chest.npz": save_to_bytes(np.savez, make_arrays(ITEMS)[0], np.ones((18, 3)))},
            ("chest.npz:arr_1", "(18, 3)", "one-hot"),
        ),
        ({"mini-imagenet-train.pkl": b"\x80\x04."}, ("mini-imagenet-train.pkl", "pickle")),
    ],
)
def test_ambiguous_layout_is_rejected_with_the_option_that_resolves_it(decode_dataset, source, files, expected_error):
    with assert_invalid_input(*expected_error):
        decode_dataset(write_tar(source, files))


@pytest.mark.parametrize(
    "options", [{"table": "x.txt"}, {"skip": "x"}, {"label_column": "x"}, {"split": "x"}, {"class_level": 2}]
)
def test_option_that_matches_nothing_is_rejected(decode_dataset, source, options):
    with assert_invalid_input(*options):
        decode_dataset(write_directory(source, CLASS_DIRECTORIES), **options)


def test_standalone_table_or_parquet_file_is_decoded(decode_dataset, source, tmp_path):
    assert decode_dataset(write_directory(source, SUBSET) / "train_100.txt").info.train_counts == [3, 3, 3]
    assert (
        decode_dataset(write_directory(tmp_path / "k", UNSPLIT["kaggle ids"][0]) / "trainLabels.csv").info.labels
        == NAMES
    )
    with assert_invalid_input("metadata.csv", "--label-column"):
        decode_dataset(write_directory(tmp_path / "ham", UNSPLIT["ham"][0]) / "metadata.csv")
    (tmp_path / "upload").write_bytes(encode_parquet(ITEMS, ["label"], label="c"))
    assert decode_dataset(tmp_path / "upload").info.class_names == NAMES


def test_preview_reports_the_origin_of_labels_and_split(source):
    actual_preview = preview_source(write_directory(source, CUB), ReadOptions())
    assert "image_class_labels.txt" in actual_preview.labels_from
    assert "train_test_split.txt" in actual_preview.split_from
