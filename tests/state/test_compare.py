import json
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rllib_ckpt.state.compare import compare


def test_a_difference_has_its_path_values_and_size():
    a, b = torch.zeros(2, 3), torch.zeros(2, 3)
    b[0, 0], b[1, 2] = 0.25, -0.5
    (found,) = compare({"net": [SimpleNamespace(w=a)]}, {"net": [SimpleNamespace(w=b)]})
    assert (found.path, found.expected, found.found, found.size) == ("net/0/w", 0.0, -0.5, 0.5)
    assert "2 of 6 differ, most at [1, 2]" in str(found)


@pytest.mark.parametrize(
    "a, b",
    [
        (None, 0),
        (1, 1.0),
        (True, 1),
        (0.0, -0.0),
        ([1], (1,)),
        ({"a": 1}, {}),
        (deque([1], 2), deque([1])),
        (torch.tensor(1.0), 1.0),
        (torch.ones(1), torch.ones(1, dtype=torch.float64)),
        (torch.ones(1), torch.ones(1, 1)),
        (np.array([2**62]), np.array([2**62 + 1])),
        (np.array([1.0]), np.array([np.nan])),
        (np.random.default_rng(0), np.random.default_rng(1)),
    ],
)
def test_near_misses_differ(a, b):
    (found, *_) = compare(a, b)
    json.dumps(found.to_dict(), allow_nan=False)


def test_nan_equals_nan_and_cycles_end():
    a, b = [float("nan")], [float("nan")]
    a.append(a)
    b.append(b)
    assert compare(a, b) == []


def test_tolerance_is_not_drowned_by_masked_logits():
    logits = np.array([-3e38, 1.0], np.float32)
    assert compare(logits, logits + np.float32(1e-6), tolerance=1e-4) == []
    assert compare(logits, logits + np.float32(1e-2), tolerance=1e-4)


def test_text_cannot_drive_the_terminal():
    assert "\x1b" not in str(compare({"\x1b[2J": "\x1b[31m"}, {})[0])
