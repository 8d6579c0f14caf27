import pytest
import torch
from torch._C import _functionalization

from firesteel.cache.pickling import dumps
from firesteel.cache.uncacheable import Uncacheable


def views_behind(view):
    wrapped = torch._to_functional_tensor(torch.ones(2, 3))
    return _functionalization.get_view_meta_sequence(view(wrapped))


def test_a_view_that_would_crash_the_pickler_is_refused():
    assert dumps(views_behind(lambda x: x.view(6)))
    with pytest.raises(Uncacheable, match="_unsafe_view"):
        dumps(views_behind(lambda x: torch.ops.aten._unsafe_view(x, [6])))
