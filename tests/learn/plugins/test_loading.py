"""Loading plug-ins, and using their components in a study."""

import re
import sys
import textwrap

import pytest

from cilcore.errors import CilError, InvalidInput
from cilcore.learn.plugins.loading import load_plugins
from cilcore.learn.training import trainer
from tests.support.engine import run_spec
from tests.support.plugin_fixtures import HEADER
from tests.support.specs import extract_results, make_tiny_spec

OFFSET_SELECTOR = """
    @selector("offset")
    def offset(images, count, generator, *, skip: int = 0):
        return torch.arange(skip + OFFSET, len(images.labels))
"""


def test_editing_a_plugin_or_what_it_imports_never_returns_a_stale_result(write_plugin, tmp_path):
    def run_with_preamble(preamble):
        files = write_plugin(OFFSET_SELECTOR, preamble)
        spec = make_tiny_spec(selector="offset")
        return extract_results(run_spec(spec, plugins=files, out=tmp_path / "out", replace=True))

    def run_with_module(offset):
        (tmp_path / "my_helper.py").write_text(f"OFFSET = {offset}\n")
        return run_with_preamble("from my_helper import OFFSET")

    assert (
        run_with_preamble("OFFSET = 0") == run_with_module(0) != run_with_module(50) == run_with_preamble("OFFSET = 50")
    )


def test_options_are_validated_before_training(write_plugin):
    with pytest.raises(InvalidInput, match=r"'x'.*integer") as raised:
        run_spec(make_tiny_spec(selector={"kind": "offset", "skip": "x"}), plugins=write_plugin(OFFSET_SELECTOR))
    assert raised.value.field.endswith("selector.skip")


def test_plugin_error_fails_only_its_runs_and_includes_the_traceback(write_plugin):
    files = write_plugin("""
        @selector("twice")
        def twice(images, count, generator):
            return [0] * count

        @corrector("broken")
        def broken(review):
            review.exemplars().logits.zero_()
            return open("/nonexistent") if review.old else uncorrected
    """)
    arms = [{"selector": "twice"}, {"corrector": "broken"}, {"name": "random+il2m", "corrector": "il2m"}]
    twice, broken, healthy = run_spec(make_tiny_spec(arms=arms), plugins=files)
    assert re.search(r"twice.*5 distinct", twice["error"])
    assert re.match(r"corrector broken .*task 1.*FileNotFoundError", broken["error"])
    assert 'open("/nonexistent")' in broken["error"]
    assert extract_results([healthy]) == extract_results(run_spec(make_tiny_spec(corrector="il2m")))


def test_a_new_corrector_trains_no_network(write_plugin, tmp_path, monkeypatch):
    run_spec(make_tiny_spec(), out=tmp_path / "out")
    monkeypatch.setattr(trainer, "train_phase", None)
    files = write_plugin("""
        @corrector("only_new")
        def only_new(review):
            return lambda features, logits: logits.index_fill(1, torch.tensor(review.old, dtype=torch.long), -1e9)
    """)
    (result,) = run_spec(make_tiny_spec(corrector="only_new"), plugins=files, out=tmp_path / "out", replace=True)
    assert result["tasks"][-1]["accuracy_per_task"][:2] == [0, 0]


def test_plugin_network_and_loss_are_reproducible_for_any_slot_count(write_plugin):
    files = write_plugin("""
        @network("mlp")
        class Mlp(nn.Sequential):
            def __init__(self, shape, *, width: int = 32):
                super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Dropout())

        @loss("smooth")
        def smooth(step):
            return nn.functional.cross_entropy(step.logits, step.labels) + 0.01 * step.features.square().mean()
    """)
    spec = make_tiny_spec(network="mlp", loss="smooth", seeds=3)
    first = run_spec(spec, plugins=files)
    assert first[0]["tasks"][0]["accuracy"] > 0.6
    assert extract_results(run_spec(spec, plugins=files, lanes=3)) == extract_results(first)


def test_an_entry_point_is_loaded(write_plugin, tmp_path):
    (tmp_path / "lab_methods.py").write_text(f"{HEADER}OFFSET = 0\n{textwrap.dedent(OFFSET_SELECTOR)}")
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info" / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info" / "entry_points.txt").write_text("[cilcore.plugins]\nlab = lab_methods\n")
    sys.path.append(str(tmp_path))
    assert run_spec(make_tiny_spec(selector="offset"))[0]["status"] == "succeeded"


@pytest.mark.parametrize(
    ("code", "message"), [("def (", "SyntaxError"), (OFFSET_SELECTOR.replace('"offset"', '"herding"'), "'herding'")]
)
def test_load_error_names_the_plugin_file(write_plugin, code, message):
    with pytest.raises(CilError, match=rf"plug-in .*random\.py: .*{message}"):
        load_plugins(write_plugin(code))
