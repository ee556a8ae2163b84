import json

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.files import parse_document, read_document

CLEAN = "name: 2027-01-02\ntraining:\n  base: {lr: 1e-3}\narms:\n  - {name: no}\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [{f'*a{i - 1}, ' * 9}]}}\n" for i in range(1, 12))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        b'{\n\t"name": "2027-01-02",\n\t"training": {"base": {"lr": 1e-3}},\n\t"arms": [{"name": "no"}]\n}',
    ],
)
def test_common_encodings_and_line_endings_are_read(tmp_path, content):
    (tmp_path / "spec").write_bytes(content)
    assert read_document(tmp_path / "spec") == {
        "name": "2027-01-02",
        "training": {"base": {"lr": 0.001}},
        "arms": [{"name": "no"}],
    }


def test_text_fields_are_not_parsed_as_numbers():
    assert parse_document("name: 1.10\ndataset: 007\narms: [{name: 1e-3, label_noise: 1e-3}]", "") == {
        "name": "1.10",
        "dataset": "007",
        "arms": [{"name": "1e-3", "label_noise": 0.001}],
    }
    assert parse_document(json.dumps({"name": "\N{ROCKET}"}), "") == {"name": "\N{ROCKET}"}


def test_a_merged_field_may_be_overridden():
    assert parse_document("a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b, y: 3}", "")["c"] == {"x": 2, "y": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seeds: 1\ndataset: digits\nseeds: 2\n", "line 3: duplicate key 'seeds', first given on line 1"),
        (b"a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2\n", "line 5: duplicate key 'y'"),
        (b"a:\n\tb: 1\n", "line 2: indent with spaces"),
        (b"a: 1\nb:2\nc: 3\n", "line 3: .* on line 2"),
        (b"a: 1\n---\nb: 2\n", "line 2: expected a single document"),
        (b"name: a: b\n", "line 1: unexpected ':'"),
        (b"arms: [\n", "line 2"),
        (b"", "should be a mapping"),
        (b"a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("name: café".encode("cp1252"), "not UTF-8"),
        (ALIASES.encode(), "more than 500,000 values"),
        (MERGES.encode(), "more than 10,000 fields"),
        (b"a: &a [*a]", "nested more than 16"),
        (b"a: " + b"[" * 100_000, "depth"),
        (b"#" * 5_000_000, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_is_rejected(tmp_path, content, message):
    (tmp_path / "spec").write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        read_document(tmp_path / "spec")
