"""Layouts that public loaders read and that no converter was designed for. Pixels encode the class and the split."""

import json

import pytest

from tests.data.readers.test_published_layouts import (
    CLASSES,
    TEST,
    TRAIN,
    encode_lines,
    make_decoy_images,
    make_images,
    make_split_lists,
)
from tests.support.dataset_sources import write_directory

SPLITS = {"train": TRAIN, "test": TEST}
LAYOUTS = {
    "dtd": (
        make_images("dtd/images/{word}/{word}_{n}.jpg")
        | make_split_lists("dtd/labels/{}1.txt", "{word}/{word}_{n}.jpg")
        | {"dtd/labels/test2.txt": encode_lines("{word}/{word}_{n}.jpg", TRAIN)},
        {"table": "*1.txt"},
    ),
    "places365": (
        make_images("data_256/{word[0]}/{word}/{i}.jpg", TRAIN)
        | make_images("val_256/Places365_val_{n}.jpg", TEST)
        | {
            "places365_train_standard.txt": encode_lines("/{word[0]}/{word}/{i}.jpg {c}", TRAIN),
            "places365_val.txt": encode_lines("Places365_val_{n}.jpg {c}", TEST),
            "categories_places365.txt": encode_lines("/{word[0]}/{word} {c}", CLASSES),
        },
        {},
    ),
    "celeba": (
        make_images("img_align_celeba/{n:06}.jpg")
        | {
            "identity_CelebA.txt": encode_lines("{n:06}.jpg {c1}"),
            "list_eval_partition.txt": encode_lines("{n:06}.jpg {test}"),
        },
        {"split": ["0=train", "1=test"]},
    ),
    "waterbirds": (
        make_images("00{i}.Species/{n}.jpg")
        | {
            "metadata.csv": encode_lines(
                "{n},00{i}.Species/{n}.jpg,{c},{test},{train}", header="img_id,img_filename,y,split,place\n"
            )
        },
        {"split": ["0=train", "1=test"]},
    ),
    "core50": (
        make_images("core50_128x128/s{i}/o{c1}/C_{n}.png")
        | {
            "run0/train_batch_00_filelist.txt": encode_lines("s{i}/o{c1}/C_{n}.png {c}", TRAIN[::2]),
            "run0/train_batch_01_filelist.txt": encode_lines("s{i}/o{c1}/C_{n}.png {c}", TRAIN[1::2]),
            "run0/test_filelist.txt": encode_lines("s{i}/o{c1}/C_{n}.png {c}", TEST),
        },
        {},
    ),
    "birdsnap": (
        make_images("images/{word}/{n}.jpg")
        | {
            "images.txt": encode_lines("u{n}\tm{n}\t{word}/{n}.jpg\t{c}", header="url\tmd5\tpath\tspecies_id\n"),
            "test_images.txt": encode_lines("{word}/{n}.jpg", TEST, "path\n"),
        },
        {"label_column": "species_id"},
    ),
    "vtab-1k": (
        make_images("images/{split}/{n:06}.jpg")
        | make_split_lists("{}.txt", "images/{split}/{n:06}.jpg {c}")
        | {"train800val200.txt": encode_lines("images/train/{n:06}.jpg {c}", TRAIN)},
        {"skip": "train800val200.txt"},
    ),
    "imagenette": (
        make_images("{split}/n0{c}/{n}.JPEG")
        | {
            "noisy_imagenette.csv": encode_lines(
                "{split}/n0{c}/{n}.JPEG,n0{c},n0{test},{test}", header="path,noisy_labels_0,noisy_labels_50,is_valid\n"
            )
        },
        {"label_column": "noisy_labels_0"},
    ),
    "mmpretrain": (
        make_images("data/x{n}.JPG")
        | {
            f"{split}.json": json.dumps(
                {
                    "metainfo": {"classes": ["first", "second", "third"]},
                    "data_list": [{"img_path": f"x{item['n']}.JPG", "gt_label": item["c"]} for item in items],
                }
            ).encode()
            for split, items in SPLITS.items()
        },
        {"label_column": "gt_label"},
    ),
    "foodx": (
        make_images("{split}_set/{split}_{n:06}.jpg")
        | make_split_lists("annot/{}_info.csv", "{split}_{n:06}.jpg,{c}")
        | {"annot/class_list.txt": encode_lines("{c} {word}", CLASSES)},
        {},
    ),
    "birds with three splits": (
        make_images("{split}/{name}/00{i}.jpg") | make_decoy_images("valid/{name}/00{i}.jpg"),
        {},
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_every_image_gets_its_class_and_split(decode_dataset, source, case):
    files, options = LAYOUTS[case]
    decoded = decode_dataset(write_directory(source, files), **options)
    for split, items in SPLITS.items():
        images = [decoded.load_images(split, label)[:, 1, 0, 0] for label in decoded.info.labels]
        expected = [[item["n"] for item in items if item["c"] == index] for index in range(len(CLASSES))]
        assert list(map(sorted, images)) == expected
