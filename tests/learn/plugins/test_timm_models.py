"""Compare the shipped list of timm's architectures with the installed timm."""

from importlib.resources import files

import pytest
import timm

from cilcore.learn.plugins import timm_models
from cilcore.spec.network_sizes import _load_timm_architectures

REGENERATION_HINT = "run `python -m cilcore.learn.plugins.timm_models > cilcore/spec/timm_models.txt`"


def test_the_list_has_the_installed_architectures_and_weights():
    shipped = _load_timm_architectures()
    assert list(shipped) == timm.list_models(), REGENERATION_HINT
    weights = {f"{name}.{tag}" for name, architecture in shipped.items() for tag in architecture.tags}
    assert weights == set(timm.list_pretrained()), REGENERATION_HINT
    for name, architecture in shipped.items():
        if architecture.tags:
            config = timm.get_pretrained_cfg(name)
            assert (architecture.tags[0], architecture.input_size) == (config.tag, config.input_size[1]), (
                REGENERATION_HINT
            )


@pytest.mark.parametrize(
    "name",
    [
        "test_vit",
        "test_vit2",
        "test_resnet",
        "deit_tiny_distilled_patch16_224",
        "vit_small_patch16_dinov3",
        "vit_base_patch16_xp_224",
        "qwen3_vit_88m_enc",
    ],
)
def test_a_shipped_line_equals_the_generated_one(name):
    assert timm_models.format_line(name) in files("cilcore.spec").joinpath("timm_models.txt").read_text().splitlines()
