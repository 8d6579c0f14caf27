"""Random blocks, in random models, give eager's results, gradients and state."""

import pytest

from tests.capture.blocks.random_stacks import program_of, source_of
from tests.marks import one_in
from tests.programs import assert_close, eagerly, empty_cache, start


@pytest.mark.parametrize("seed", one_in(3, [13, 41, 104, 106, 109, 112, 227, 239]))
def test_a_random_stack(seed):
    program = program_of(source_of(seed))
    with empty_cache():
        actual, report, *_ = start(program, strict=True)
    assert_close(actual, eagerly(program))
    assert report["kernels"] and report["blocks_reused"]
