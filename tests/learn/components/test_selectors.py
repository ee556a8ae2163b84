"""Exemplar selectors, on worked examples."""

import numpy as np
import pytest
import torch

from cilcore.learn.parts import MASKED
from tests.support.engine import bind_component, make_outputs


def select_indices(kind, images, count, seed=0):
    return bind_component("selector", kind)(images, count, torch.Generator().manual_seed(seed))[:count].tolist()


def test_herding_matches_worked_example():
    # Normalised: (1, 0), (0, 1), (.6, .8), (.8, .6), (1, 0), with mean (.68, .48). The nearest is row 3.
    # The next residual is (.56, .36), at squared distances .195 and .323 from rows 2 and 0. Then (.64, .04): row 0.
    images = make_outputs([0] * 5, features=[[5, 0], [0, 2], [3, 4], [8, 6], [1, 0]])
    assert select_indices("herding", images, 3) == [3, 2, 0]
    assert sorted(select_indices("herding", images, 5)) == [0, 1, 2, 3, 4]


def test_herding_matches_reference_implementation():
    features = np.random.default_rng(0).normal(size=(60, 8))
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    expected = []
    for k in range(1, 21):
        errors = np.linalg.norm(unit.mean(0) - (unit + unit[expected].sum(0)) / k, axis=1)
        errors[expected] = np.inf
        expected.append(int(errors.argmin()))
    assert select_indices("herding", make_outputs([0] * 60, features=features.tolist()), 20) == expected


def test_core_ranks_by_margin_not_by_logit():
    images = make_outputs([1] * 4, logits=[[8, 9, 0], [0, 4, 1], [3, 1, 2], [-3, -1, -5]])
    assert images.margins().tolist() == [1, 3, -2, 2]
    assert select_indices("core_high", images, 2) == [1, 3]
    assert select_indices("core_low", images, 2) == [2, 0]
    assert make_outputs([0], logits=[[2, MASKED]]).margins().tolist() == [2]


def test_random_is_uniform_without_replacement():
    draws = [select_indices("random", make_outputs([0] * 4), 2, seed) for seed in range(400)]
    assert all(first != second for first, second in draws)
    assert np.bincount(np.ravel(draws)) == pytest.approx([200] * 4, abs=35)


def test_logit_selectors_match_worked_example():
    # True-class softmax scores .50, .67, .88 and .33; entropies .69, .83, .44 and 1.10.
    images = make_outputs([0] * 4, logits=[[5, 5, -99], [1, 0, -1], [3, 0.5, 0], [2, 2, 2]])
    assert select_indices("softmax_top", images, 4) == [2, 1, 0, 3]
    assert select_indices("softmax_bottom", images, 2) == [3, 0]
    assert select_indices("entropy", images, 4) == [3, 1, 0, 2]
    assert select_indices("distance", images, 4) == [1, 3, 2, 0]
    assert select_indices("softmax_top", make_outputs([0, 0], logits=[[40, 0], [50, 0]]), 1) == [1]


def test_k_center_selects_central_then_farthest_images():
    angles = np.radians([0, 10, 40, 50, 90, 90])
    images = make_outputs([0] * 6, features=np.stack([np.cos(angles), np.sin(angles)], 1).tolist())
    assert select_indices("k_center", images, 3) == [3, 0, 4]
    assert sorted(select_indices("k_center", images, 6)) == list(range(6))
