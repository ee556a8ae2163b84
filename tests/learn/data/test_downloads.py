import gzip
import hashlib
import pickle
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision import datasets

from cilcore.data.digits import write_digits
from cilcore.data.pack import pack_source
from cilcore.data.readers import array_files
from cilcore.errors import CilError
from cilcore.learn.data import downloads
from cilcore.learn.data.downloads import OfficialFile, fetch_builtin
from cilcore.spec import builtin_datasets
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from tests.support.dataset_sources import (
    DecodedDataset,
    assert_invalid_input,
    decode_and_verify,
    encode_mat,
    make_random_pixels,
    make_tiny_imagenet,
    write_directory,
    write_tar,
    write_zip,
)


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def encode_idx(values):
    values = np.asarray(values, np.uint8)
    return gzip.compress(struct.pack(f">I{values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes())


CIFAR = {
    "cifar-100-python/meta": pickle.dumps(
        {"fine_label_names": ["apple", "bee"], "coarse_label_names": ["fruit", "insects"]}
    )
}
MNIST = {}
SVHN = {}
for split, prefix, y in (("train", "train", [1, 0, 1]), ("test", "t10k", [0, 1])):
    batch = {
        "data": make_random_pixels(len(y), 3072, seed=len(y)),
        "fine_labels": y,
        "coarse_labels": y,
        "filenames": ["a.png"] * len(y),
        "batch_label": split,
    }
    CIFAR[f"cifar-100-python/{split}"] = pickle.dumps(batch)
    MNIST |= {
        f"{prefix}-images-idx3-ubyte.gz": encode_idx(make_random_pixels(len(y), 28, 28)),
        f"{prefix}-labels-idx1-ubyte.gz": encode_idx(y),
    }
    SVHN[f"{split}_32x32.mat"] = encode_mat(
        X=make_random_pixels(32, 32, 3, len(y)), y=np.array([[label or 10] for label in y], np.uint8)
    )


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


@pytest.fixture
def patch_builtin(monkeypatch):
    """Return a function that overrides a built-in dataset's declared fields, to match a stub download."""

    def override_fields(name, **fields):
        monkeypatch.setitem(BUILTIN_DATASETS, name, BUILTIN_DATASETS[name].model_copy(update=fields))

    return override_fields


def test_digits_matches_its_declared_info(target):
    assert write_digits(target) == BUILTIN_DATASETS["digits"] == DecodedDataset(target).info
    assert DecodedDataset(target).load_images("train").max() == 255


@pytest.mark.slow
def test_digits_does_not_import_torch(target):
    script = (
        "import sys, pathlib; from cilcore.learn.data.downloads import fetch_builtin;"
        "directory = pathlib.Path(sys.argv[1]);"
        "print(fetch_builtin('digits', directory, directory).hash, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, target], text=True)
    assert output.split() == [BUILTIN_DATASETS["digits"].hash, "False"]


def test_declared_counts_sum_to_the_published_totals():
    assert {name: (sum(info.train_counts), sum(info.test_counts)) for name, info in BUILTIN_DATASETS.items()} == {
        "digits": (1438, 359),
        "cifar10": (50_000, 10_000),
        "cifar100": (50_000, 10_000),
        "tinyimagenet": (100_000, 10_000),
        "mnist": (60_000, 10_000),
        "fashion_mnist": (60_000, 10_000),
        "svhn": (73_257, 26_032),
    }


@pytest.fixture
def serve_files(monkeypatch):
    """Return a function that serves stub files on loopback as the official files. None makes a response stall."""
    contents = {}
    requested_paths = []
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            content = contents.get(self.path[1:], b"")
            self.send_response(200 if self.path[1:] in contents else 404)
            self.send_header("Content-Length", str(100 if content is None else len(content)))
            self.end_headers()
            shutdown_event.wait(20) if content is None else self.wfile.write(content)

    def start_serving(files):
        contents.update(files)
        mirrors = [f"http://127.0.0.1:{server.server_port}/{directory}" for directory in ("gone/", "")]
        official = [OfficialFile([url + name for url in mirrors], compute_md5(files[name] or b"")) for name in files]
        monkeypatch.setattr(downloads, "list_official_files", lambda _: official)
        monkeypatch.setattr(
            array_files, "OFFICIAL_MD5_SUMS", {compute_md5(content) for content in [*CIFAR.values(), *SVHN.values()]}
        )
        return contents, requested_paths

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield start_serving
        shutdown_event.set()
        server.shutdown()


def test_declared_hash_derives_from_the_download_checksum():
    for name in BUILTIN_DATASETS.keys() - {"digits"}:
        first = downloads.list_official_files(name)[0]
        assert (
            BUILTIN_DATASETS[name].hash
            == builtin_datasets._build_dataset_info(first.md5, (1, 1, 1), [1, 1], [1, 1]).hash
        )


def test_pickle_allowlist_matches_torchvision_checksums():
    cifars = [
        [*dataset_class.train_list, *dataset_class.test_list, ["", dataset_class.meta["md5"]]]
        for dataset_class in (datasets.CIFAR10, datasets.CIFAR100)
    ]
    svhn = {datasets.SVHN.split_list[split][2] for split in ("train", "test")}
    assert {checksum for files in cifars for _, checksum in files} | svhn == array_files.OFFICIAL_MD5_SUMS


@pytest.mark.parametrize("name", ["cifar100", "mnist", "fashion_mnist", "svhn"])
def test_download_matches_torchvision_and_has_the_declared_hash(
    monkeypatch, serve_files, patch_builtin, target, tmp_path, name
):
    monkeypatch.setattr(datasets.CIFAR100, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    unpacked = {f"MNIST/raw/{file[:-3]}": gzip.decompress(content) for file, content in MNIST.items()}
    root = write_directory(tmp_path / "oracle", CIFAR | SVHN | unpacked)
    if name == "svhn":
        serve_files(SVHN)
        svhn = datasets.SVHN(root)
        images = svhn.data.transpose(0, 2, 3, 1)
        labels = svhn.labels
    else:
        serve_files({"cifar.tar.gz": write_tar(tmp_path / "tar", CIFAR).read_bytes()} if name == "cifar100" else MNIST)
        oracle = (datasets.CIFAR100 if name == "cifar100" else datasets.MNIST)(root)
        images = np.asarray(oracle.data)
        labels = np.asarray(oracle.targets)
    with pytest.raises(CilError, match="train_counts"):
        fetch_builtin(name, target, tmp_path)
    patch_builtin(name, labels=[0, 1], train_counts=[1, 2], test_counts=[1, 1])
    info = fetch_builtin(name, target, tmp_path)
    assert info.hash == DecodedDataset(target).info.hash == BUILTIN_DATASETS[name].hash
    assert DecodedDataset(target).load_images("train", 0).tobytes() == images[labels == 0].tobytes()
    assert info.class_names == {"cifar100": ["apple", "bee"], "fashion_mnist": ["T-shirt/top", "Trouser"]}.get(name)


def test_only_official_pickles_are_decoded(monkeypatch, target, tmp_path):
    archive = write_tar(tmp_path / "source", CIFAR)
    with assert_invalid_input("cifar-100-python/meta", "pickle"):
        decode_and_verify(tmp_path, archive)
    monkeypatch.setattr(array_files, "OFFICIAL_MD5_SUMS", set(map(compute_md5, CIFAR.values())))
    packed = pack_source(write_directory(tmp_path / "unpacked", CIFAR), target)
    assert decode_and_verify(tmp_path, archive).info == decode_and_verify(tmp_path, packed).info
    assert decode_and_verify(tmp_path, archive, label_column="coarse").info.class_names == ["fruit", "insects"]
    files = MNIST | {file[:-3]: gzip.decompress(content) for file, content in MNIST.items()}
    assert decode_and_verify(tmp_path, write_directory(tmp_path / "raw", files)).info.train_counts == [1, 2]


def test_tiny_imagenet_is_numbered_in_wnid_order(serve_files, patch_builtin, target, tmp_path):
    serve_files({"tiny.zip": write_zip(tmp_path / "zip", make_tiny_imagenet()).read_bytes()})
    patch_builtin("tinyimagenet", shape=(8, 8, 3), labels=[0, 1], train_counts=[3, 3], test_counts=[1, 2])
    info = fetch_builtin("tinyimagenet", target, tmp_path)
    assert (info.labels, info.class_names) == ([0, 1], ["bullfrog", "Egyptian cat"])


def test_checksum_mismatch_gives_a_one_line_error_and_leaves_no_file(serve_files, target, tmp_path):
    contents, _ = serve_files({"cifar.tar.gz": b"official"})
    contents["cifar.tar.gz"] = b"<html>"
    with pytest.raises(CilError, match=rf"^.*{compute_md5(b'official')}.*`cil dataset add cifar100 PATH`.*$"):
        fetch_builtin("cifar100", target, tmp_path)
    assert not list((tmp_path / "cifar100").iterdir())


def test_only_corrupt_files_are_downloaded_again(serve_files, patch_builtin, target, tmp_path):
    _, requested_paths = serve_files(MNIST)
    patch_builtin("mnist", labels=[0, 1], train_counts=[1, 2], test_counts=[1, 1])
    corrupt_name = next(iter(MNIST))
    directory = write_directory(tmp_path / "mnist", MNIST | {corrupt_name: b"corrupt", "tmpabcd1234": b"partial"})
    directory.chmod(0o750)
    fetch_builtin("mnist", target, tmp_path)
    assert requested_paths == [f"/gone/{corrupt_name}", f"/{corrupt_name}"]
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == MNIST
    assert (directory / corrupt_name).stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_stalled_download_times_out_once_for_all_waiters(monkeypatch, serve_files, target, tmp_path):
    _, requested_paths = serve_files({"cifar.tar.gz": None})
    monkeypatch.setattr(downloads, "DOWNLOAD_TIMEOUT_SECONDS", 1)
    with ThreadPoolExecutor(3) as pool:
        fetches = [pool.submit(fetch_builtin, "cifar100", target, tmp_path) for _ in range(3)]
        assert all("timed out" in str(fetch.exception(15)) for fetch in fetches)
    assert requested_paths.count("/cifar.tar.gz") == 1
