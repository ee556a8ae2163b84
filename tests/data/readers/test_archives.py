import tarfile
from zipfile import ZIP_BZIP2, ZipFile

import pytest

from cilcore.data import limits
from cilcore.data.decode import decode
from tests.support.dataset_sources import assert_invalid_input, make_image_files, write_directory, write_tar, write_zip

FILES = make_image_files("a", "b")


def make_link(kind, destination):
    member = tarfile.TarInfo("a/link.png")
    member.type = kind
    member.linkname = str(destination)
    return member


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_each_tar_compression_decodes_like_a_windows_zip(decode_dataset, source, tmp_path, mode):
    tar = write_tar(source, {"./": b""} | {f"./{name}": content for name, content in FILES.items()}, mode)
    zipped = write_zip(tmp_path / "zip", {name.replace("/", "\\"): content for name, content in FILES.items()})
    assert decode_dataset(tar).info == decode_dataset(zipped).info


def test_utf8_member_names_are_decoded_without_the_flag(decode_dataset, source):
    """macOS omits the UTF-8 flag."""
    source.write_bytes(
        write_zip(source, make_image_files("cafQQQQ", "tea")).read_bytes().replace(b"QQQQ", "éé".encode())
    )
    assert decode_dataset(source).info.labels == ["caféé", "tea"]


@pytest.mark.parametrize("write", [write_zip, write_tar])
@pytest.mark.parametrize("name", ["../../escaped.png", "a/../../escaped.png", "..\\escaped.png", "{}/escaped.png"])
def test_path_traversal_is_rejected(source, target, tmp_path, write, name):
    with assert_invalid_input("*escaped.png", "outside"):
        decode(write(source, FILES | {name.format(tmp_path): b"x"}), target)
    assert set(tmp_path.rglob("*")) == {source, target}


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_link_to_an_external_file_is_rejected(decode_dataset, source, tmp_path, kind):
    outside = write_directory(tmp_path / "outside", FILES) / "a/0.png"
    with assert_invalid_input("a/link.png", "link"):
        decode_dataset(write_tar(source, FILES, extra=[make_link(kind, outside)]))


def test_a_hard_link_within_a_tar_is_a_copy(decode_dataset, source):
    assert decode_dataset(
        write_tar(source, FILES, extra=[make_link(tarfile.LNKTYPE, "a/0.png")])
    ).info.train_counts == [3, 2]


@pytest.mark.parametrize("write", [write_zip, write_tar])
@pytest.mark.parametrize(
    ("limit", "value", "expected_error"),
    [
        ("MIN_EXPANSION_LIMIT_BYTES", 1, ("dataset", "GiB")),
        ("MAX_ENTRIES", 3, ("dataset", " 3 ")),
        ("MAX_FILE_BYTES", 999, ("a/zeros.png", "MiB")),
    ],
)
def test_archive_limits_are_enforced(decode_dataset, source, monkeypatch, write, limit, value, expected_error):
    monkeypatch.setattr(limits, limit, value)
    with assert_invalid_input(*expected_error):
        decode_dataset(write(source, FILES | {"a/zeros.png": bytes(3 * limits.MIB)}))


def test_oversized_tar_header_is_rejected(decode_dataset, source):
    member = tarfile.TarInfo("note")
    member.pax_headers = {"comment": "x" * 2 * limits.MIB}
    with assert_invalid_input("dataset", "1 MiB"):
        decode_dataset(write_tar(source, FILES, extra=[member]))


def test_zip_compression_other_than_deflate_is_rejected(decode_dataset, source):
    with ZipFile(source, "w", ZIP_BZIP2) as archive:
        archive.writestr("a/0.png", b"x")
    with assert_invalid_input("a/0.png", "deflate"):
        decode_dataset(source)


@pytest.mark.parametrize(
    ("write", "end_offset"),
    [(write_zip, 1000), (write_tar, 1000), (write_tar, -4), (lambda *arguments: write_tar(*arguments, "w"), 5 * 1024)],
)
def test_truncated_archive_is_rejected(decode_dataset, source, write, end_offset):
    source.write_bytes(write(source, FILES).read_bytes()[:end_offset])
    with assert_invalid_input("dataset", "truncated"):
        decode_dataset(source)


@pytest.mark.parametrize("content", [b"", b"hello", FILES["a/0.png"]], ids=["empty", "text", "image"])
def test_unknown_file_format_is_rejected(decode_dataset, source, content):
    source.write_bytes(content)
    with assert_invalid_input("dataset", ".npz", "zip", "tar"):
        decode_dataset(source)


def test_chained_tar_headers_share_one_limit(decode_dataset, source):
    header = tarfile.TarInfo.create_pax_global_header({"comment": "x" * (limits.MIB // 2)})
    source.write_bytes(header * 3 + write_tar(source, FILES, "w").read_bytes())
    with assert_invalid_input("dataset", "1 MiB"):
        decode_dataset(source)


def test_the_tar_header_limit_does_not_apply_to_content(decode_dataset, source):
    assert decode_dataset(write_tar(source, {"video.mov": bytes(3 * limits.MIB)} | FILES)).info.labels == ["a", "b"]


def test_a_zip_may_have_cp437_directory_names_and_utf8_file_names(decode_dataset, source):
    """`ZipFile.mkdir` and `shutil.make_archive` write such archives on Python 3.14.8."""
    content = write_zip(source, {"cafQ/": b""} | make_image_files("café", "tea")).read_bytes()
    source.write_bytes(content.replace(b"cafQ/", "café/".encode("cp437")))
    assert decode_dataset(source).info.labels == ["café", "tea"]


def test_zip_file_names_in_an_unknown_encoding_are_rejected(decode_dataset, source):
    source.write_bytes(write_zip(source, make_image_files("cafQ", "tea")).read_bytes().replace(b"cafQ/", b"caf\xe9/"))
    with assert_invalid_input("dataset", "UTF-8"):
        decode_dataset(source)
