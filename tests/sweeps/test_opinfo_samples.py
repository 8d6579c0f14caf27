import pytest

from sweeps import ledger
from sweeps.conformance.running import is_generated, run

GENERATED = """
addcdiv/float32 amax/special argmin/special cat/bool clamp/special constant_pad_nd/uint8
div.floor_rounding/int64 flip/noncontiguous hypot/special lerp/bfloat16 logsumexp/special
masked_fill/float16 nn.functional.avg_pool2d/float32 nn.functional.layer_norm/bfloat16
nn.functional.avg_pool3d/float64 nn.functional.nll_loss/float32 nn.functional.hardswish/float32
roll/symbolic round.decimals_3/float32 slice_scatter/noncontiguous sum/uint8 var/float64
"""


@pytest.mark.parametrize("case", GENERATED.split())
def test_a_generated_op_gives_eagers_results(case, device):
    outcome = run(case, device, most=2)
    assert outcome.status == ledger.PASSED, outcome.detail
    assert outcome.kernels


def test_max_pooling_gives_eagers_results(device):
    # Dilated samples are library calls, and with some versions of torch those come first.
    outcome = run("nn.functional.max_pool2d/float64", device, most=8)
    assert outcome.status == ledger.PASSED, outcome.detail
    assert outcome.kernels


@pytest.mark.parametrize("case", ["sort/float32", "fft.rfft/float32", "cumsum/int64"])
def test_a_library_call_gives_eagers_results(case, device):
    outcome = run(case, device, most=2)
    assert outcome.status == ledger.PASSED, outcome.detail
    assert not is_generated(outcome)


@pytest.mark.no_kernels("the one op is left to eager mode")
def test_an_op_that_cannot_be_traced_is_contained(device):
    assert run("masked_select/float32", device, most=1).status == ledger.CONTAINED
