"""A spec keeps the key that 0.2.0 gave it, so that its stored stages are reused.

If a new field fails these tests, mark it with `omit_from_key_if`. Change a pinned key only along with a version.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pytest

from cilcore.results.bundle import Provenance
from cilcore.spec.catalog import Catalog, load_builtin_entries
from cilcore.spec.fields import OMIT_FROM_KEY_KEYWORD, Section, omit_from_key_if
from cilcore.spec.planning.keys import compute_config_cache_key, compute_scoring_cache_key
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.recipe import ComponentConfig, Recipe

PINNED = json.loads(Path(__file__).with_name("released_keys.json").read_text())


@pytest.fixture
def environment(environment):
    return replace(environment, has_bf16={"cpu": True, "cuda": True})


@pytest.mark.parametrize("pinned", PINNED, ids=range(len(PINNED)))
def test_released_key_is_unchanged(plan_study, pinned):
    assert plan_study(**pinned["spec"]).runs[0].score == pinned["score"]


def test_new_field_changes_a_key_only_when_set():
    class Before(Section):
        recipe: Recipe = Recipe()

    class After(Before):
        nesterov: Annotated[bool, omit_from_key_if(False)] = False

    before, unused, used = (
        compute_config_cache_key(s, s.recipe, Catalog.with_plugins()) for s in (Before(), After(), After(nesterov=True))
    )
    assert before == unused != used


def test_new_option_changes_a_key_only_when_set():
    entry = next(entry for entry in load_builtin_entries() if entry.kind == "il2m")
    later = Catalog([entry.model_copy(update={"options": {"properties": {"floor": {OMIT_FROM_KEY_KEYWORD: 1}}}})])
    unused, used = (
        compute_scoring_cache_key(Recipe(corrector=ComponentConfig(kind="il2m", floor=floor)), later)
        for floor in (1, 2)
    )
    assert compute_scoring_cache_key(Recipe(corrector=ComponentConfig(kind="il2m")), Catalog([entry])) == unused != used


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_fp32_on_cuda_has_a_new_key_and_a_stored_study_keeps_the_old_one(
    resolve_study, environment, device, precision
):
    resolution = resolve_study(compute={"device": device, "precision": precision})
    current = Provenance.from_resolved(resolution, environment.catalog)
    released = Provenance.model_validate(current.model_dump(exclude={"precision_versions"}))
    keys = {
        make_plan(resolution.study, resolution.datasets, p.build_catalog()).runs[0].score for p in (current, released)
    }
    assert len(keys) == (2 if (device, precision) == ("cuda", "fp32") else 1)
