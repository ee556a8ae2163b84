import numpy as np
import pytest

from cilcore.data import limits
from tests.support.dataset_sources import assert_invalid_input, encode_image, make_random_pixels, write_npz, write_zip

X = make_random_pixels(12, 8, 10, 3)
X_TEST = make_random_pixels(3, 8, 10, 3, seed=1)
ARRAYS = {"x_train": X, "y_train": np.tile([35, 10, 20], 4), "x_test": X_TEST, "y_test": np.array([20, 35, 10])}


@pytest.fixture
def read_arrays(decode_dataset, source):
    def read_arrays(size=None, **changes):
        arrays = {name: values for name, values in (ARRAYS | changes).items() if values is not None}
        return decode_dataset(write_npz(source, **arrays), size=size)

    return read_arrays


def test_every_image_keeps_its_pixels_label_and_split(read_arrays):
    decoded = read_arrays()
    info = decoded.info
    assert (info.shape, info.labels, info.notes) == ((8, 10, 3), [10, 20, 35], [])
    assert (info.train_counts, info.test_counts) == ([4] * 3, [1] * 3)
    for split in ("train", "test"):
        for label in info.labels:
            expected = ARRAYS[f"x_{split}"][ARRAYS[f"y_{split}"] == label]
            assert sorted(map(bytes, decoded.load_images(split, label))) == sorted(map(bytes, expected))


@pytest.mark.parametrize(
    "changes",
    [
        {"x_train": X.transpose(0, 3, 1, 2)},
        {"x_train": np.asfortranarray(X)},
        {"x_train": X / 255},
        {"x_train": (X / 255).astype(np.float16)},
        {"x_train": X.astype(np.float32)},
        {"x_train": X.astype(">i8")},
        {"x_train": X.astype(np.uint16) * 257},
        {"x_train": np.concatenate([X, np.full_like(X[..., :1], 255)], axis=3)},
        {"y_train": ARRAYS["y_train"][:, None].astype(float)},
        {"x_train": X[::-1], "y_train": ARRAYS["y_train"][::-1]},
        {"x_train": None, "X_train": X},
        {"x_test": None, "y_test": None, "x_val": X_TEST, "y_val": ARRAYS["y_test"]},
    ],
)
def test_equivalent_dtypes_layouts_and_keys_decode_identically(read_arrays, changes):
    plain = read_arrays()
    changed = read_arrays(**changes)
    assert changed.info.hash == plain.info.hash
    assert np.array_equal(changed.load_images("train"), plain.load_images("train"))


def test_the_splits_of_ten_bit_arrays_share_one_scale(read_arrays):
    decoded = read_arrays(
        x_train=np.rint(X * (1023 / 255)).astype(np.uint16), x_test=np.full(X_TEST.shape, 200, np.uint16)
    )
    assert np.array_equal(decoded.load_images("train"), read_arrays().load_images("train"))
    assert (decoded.info.bits, np.unique(decoded.load_images("test")).tolist()) == (10, [50])


def test_image_files_hash_like_the_same_arrays(read_arrays, decode_dataset, tmp_path):
    files = {
        f"{split}/{label}/{number}.png": encode_image(image)
        for split in ("train", "test")
        for number, (image, label) in enumerate(zip(ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"], strict=True))
    }
    assert decode_dataset(write_zip(tmp_path / "zip", files)).info == read_arrays().info


def test_the_hash_covers_shape_pixels_labels_and_names(read_arrays):
    one_pixel = X.copy()
    one_pixel[5, 0, 0, 0] ^= 1
    variants = [
        {},
        {"x_train": one_pixel},
        {"x_train": X.reshape(12, 10, 8, 3), "x_test": X_TEST.reshape(3, 10, 8, 3)},
        {"y_train": np.roll(ARRAYS["y_train"], 1)},
        {"y_train": ARRAYS["y_train"] + 1, "y_test": ARRAYS["y_test"] + 1},
        {"class_names": ["a", "b", "c"]},
    ]
    assert len({read_arrays(**changes).info.hash for changes in variants}) == len(variants)


def test_images_without_a_channel_axis_are_grayscale(read_arrays):
    assert read_arrays(x_train=X[..., 0], x_test=X_TEST[..., 0]).info.shape == (8, 10, 1)


def test_labels_may_be_text(read_arrays):
    names = np.array(["zèbre", "ant", "cat"])
    info = read_arrays(y_train=np.tile(names, 4), y_test=np.strings.encode(names, "utf-8"), class_names=names).info
    assert (info.labels, info.class_names) == (["ant", "cat", "zèbre"], None)


def test_names_follow_the_sorted_labels_or_are_looked_up_by_label(read_arrays):
    assert read_arrays(class_names=["a", "b", "c"]).info.class_names == ["a", "b", "c"]
    assert read_arrays(class_names=[f"n{label}" for label in range(40)]).info.class_names == ["n10", "n20", "n35"]


def test_drawn_test_split_is_20_percent_of_each_class_in_any_source_order(read_arrays):
    x = make_random_pixels(62, 8, 8)
    y = np.repeat([0, 1, 2], [50, 10, 2])
    decoded, backwards = (
        read_arrays(x_train=x[::step], y_train=y[::step], x_test=None, y_test=None) for step in (1, -1)
    )
    assert (decoded.info.train_counts, decoded.info.test_counts) == ([40, 8, 1], [10, 2, 1])
    assert sorted(map(bytes, [*decoded.load_images("train"), *decoded.load_images("test")])) == sorted(map(bytes, x))
    assert "20% of each class" in decoded.notes
    assert backwards.info == decoded.info


def test_images_in_both_splits_are_counted(read_arrays):
    assert "pixel for pixel: 2 of 3" in read_arrays(x_test=np.stack([X[0], X[1], X_TEST[0]])).notes


def test_size_option_resizes_arrays(read_arrays):
    assert read_arrays(size=16).load_images("train").shape == (12, 16, 16, 3)


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"x_train": X / 127.5 - 1}, ("x_train", "float64", "-1 to 1")),
        ({"x_test": X_TEST / 2}, ("x_test", "range")),
        ({"x_train": np.where(X == 7, np.nan, X)}, ("x_train", "NaN")),
        ({"x_train": X.reshape(12, -1)}, ("x_train", "(12, 240)")),
        ({"x_train": X[:0]}, ("x_train", "no images")),
        ({"x_train": np.array(3)}, ("x_train", "shape ()")),
        ({"x_train": None}, ("x_train", "x_test, y_test, y_train")),
        ({"y_test": None}, ("x_test", "--label-column")),
        ({"y_train": np.arange(5)}, ("y_train", "(5,)", "12", "x_train")),
        ({"y_train": np.arange(12) / 2}, ("y_train", "integers")),
        ({"y_train": np.array(["a"] * 12, dtype=object)}, ("y_train", "unpickled")),
        ({"y_test": np.array(["10", "20", "35"])}, ("y_test", "numbers")),
        ({"y_test": np.array([10, 10, 35]), "class_names": list("abc")}, ("dataset", "test images", "20 (b)")),
        ({"y_test": np.array([10, 20, 99])}, ("dataset", "training images", "99")),
        ({"y_train": np.arange(12) // 11, "x_test": None}, ("dataset", "one image", "class 1")),
        ({"y_train": np.zeros(12), "x_test": None}, ("dataset", "two classes")),
        ({"class_names": ["a", "b"]}, ("class_names", "2 names", "3 classes")),
        ({"size": 100_000}, ("size", "8 to 1024", "100000")),
    ],
)
def test_invalid_array_is_rejected(read_arrays, changes, expected_error):
    with assert_invalid_input(*expected_error):
        read_arrays(**changes)


def test_corrupt_npy_file_is_rejected(decode_dataset, source):
    with assert_invalid_input("x_train", "read"):
        decode_dataset(write_zip(source, {"x_train.npy": b"nonsense", "y_train.npy": b""}))


def test_an_npz_cannot_expand_past_the_limit(read_arrays, monkeypatch):
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT_BYTES", 1000)
    with assert_invalid_input("dataset", "GiB"):
        read_arrays(x_train=np.zeros((12, 500, 500), dtype=np.uint8))


def test_resizing_cannot_expand_past_the_limit(read_arrays, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", limits.MIB)
    with assert_invalid_input("size", "GiB"):
        read_arrays(size=1024)


def test_progress_increases_to_the_image_count(decode_dataset, source):
    calls = []
    decode_dataset(
        write_npz(source, x=make_random_pixels(600, 8, 8), y=np.arange(600) % 2),
        progress=lambda *call: calls.append(call),
    )
    assert len(calls) > 1
    assert calls == sorted(calls)
    assert calls[-1] == (600, 600)
