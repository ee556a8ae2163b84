import pytest

from cilcore.results.fast_records import build_record_decoder, encode_record
from cilcore.results.records import ScoreDetails

DETAILS = b'{"correction_seconds":0.5,"newest_task_share":0.5,"confusion":%b}'


@pytest.mark.parametrize(
    "confusion", [b"null", b"[]", b"[[0,1,2]]", b"[[10,1,2],[3,4,50]]", b"[[0, -1, 2]]", b'[["a","\\u0062",2]]']
)
def test_mirror_serializes_a_confusion_as_the_model_does(confusion):
    expected = ScoreDetails.model_validate_json(DETAILS % confusion).model_dump_json().encode()
    assert encode_record(build_record_decoder(ScoreDetails)(DETAILS % confusion)) == expected


@pytest.mark.parametrize(
    "confusion",
    [
        b"5",
        b"[5]",
        b"[[0,1]]",
        b"[[0,,2]]",
        b"[[0,01,2]]",
        b"[[0,1,2.5]]",
        b'[[0,1,"a"]]',
        b"[[0,1,2],3]",
        pytest.param(b"[[0,1,%b]]" % (b"9" * 5000), id="long integer"),
    ],
)
def test_mirror_rejects_an_invalid_confusion(confusion):
    with pytest.raises(ValueError):
        build_record_decoder(ScoreDetails)(DETAILS % confusion)
