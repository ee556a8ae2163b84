"""Truncation of the exemplar memory."""

import torch

from cilcore.learn.data.images import SampleIndex
from cilcore.learn.method.memory import truncate_memory


def test_truncate_memory_retains_first_exemplars_of_each_class():
    remaining = truncate_memory(
        SampleIndex(torch.tensor([9, 4, 7, 1, 8, 2, 3]), torch.tensor([2, 2, 2, 3, 4, 4, 4])), 2
    )
    assert (remaining.indices.tolist(), remaining.labels.tolist()) == ([9, 4, 1, 8, 2], [2, 2, 3, 4, 4])
