"""The engine attaches no meaning to the name of a component's option."""

import pytest

from cilcore.errors import CilError
from cilcore.learn.parts import selector
from tests.support.engine import load_task_records, run_on_small_dataset
from tests.support.specs import make_tiny_spec


def test_option_names_have_no_special_meaning(write_plugin, tmp_path):
    files = write_plugin("""
        @network("mlp")
        def mlp(shape, *, frozen: bool = False, pretrained: bool = False):
            return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 16))

        @selector("custom")
        def custom(images, count, generator, *, frozen: bool = True, uses_augmentation: Augmented = True):
            return images.margins().argsort()
    """)

    def train_run(network=None, selector=None):
        parts = {"network": {"kind": "mlp"} | (network or {}), "selector": {"kind": "custom"} | (selector or {})}
        run_on_small_dataset(
            make_tiny_spec(training=make_tiny_spec()["training"] | {"augment": "crop"}, **parts),
            plugins=files,
            out=tmp_path / "out",
            replace=True,
        )
        return [(record.details.loss, record.details.chosen) for record in load_task_records(tmp_path / "out")]

    assert train_run() == train_run({"frozen": True, "pretrained": True}, {"frozen": False})
    assert train_run() != train_run(selector={"uses_augmentation": False})


def test_untyped_augmented_option_is_rejected():
    def select_images(images, count, generator, *, augmented: bool = False): ...

    with pytest.raises(CilError, match="augmented: Augmented"):
        selector("custom")(select_images)
