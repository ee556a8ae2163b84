"""BiC's bias correction, against SciPy's optimizer."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from cilcore.learn.method import rebalancing
from tests.support.engine import (
    to_float_tensor,
)


def test_fit_bias_matches_scipy_optimum():
    rng = np.random.default_rng(0)
    labels = np.arange(4).repeat(50)
    logits = rng.normal(size=(200, 4)) + 2 * np.eye(4)[labels]
    logits[:, 2:] = 3 * logits[:, 2:] + 4

    def compute_loss(x):
        corrected = np.hstack([logits[:, :2], x[0] * logits[:, 2:] + x[1]])
        return (
            rebalancing.L2_PENALTY * ((x[0] - 1) ** 2 + x[1] ** 2)
            - log_softmax(corrected, 1)[np.arange(200), labels].mean()
        )

    fitted = rebalancing.fit_bias(to_float_tensor(logits.tolist()), torch.tensor(labels), range(2, 4))
    assert list(map(float, fitted)) == pytest.approx(minimize(compute_loss, [1, 0]).x, abs=1e-3)
    assert float(fitted[0]) == pytest.approx(0.5, abs=0.2)
