"""Weight imprinting and gradient masking of `CosineHead`."""

import pytest

from cilcore.learn.method.cosine_head import CosineHead
from tests.support.engine import (
    to_float_tensor,
)


def test_new_rows_are_imprinted_and_old_rows_get_no_gradient():
    head = CosineHead(2, 3)
    head.weight.data = to_float_tensor([[3, 0], [0, 5], [1, 1]])
    head.initialize_from_means(range(2, 3), to_float_tensor([[0.3, 0.4]]))
    logits = head(to_float_tensor([[0, 2]]))
    assert (head.weight[2].tolist(), logits[0].tolist()) == (pytest.approx([2.4, 3.2]), pytest.approx([0, 10, 8]))
    logits.sum().backward()
    assert head.weight.grad.abs().sum(1).bool().tolist() == [False, False, True]
