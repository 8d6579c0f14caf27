import pickle

import pytest
import torch

from firesteel.compare.digests import Shelf, digest, finish
from firesteel.compare.distance import gaps


def gap_between(want, got, sample=None):
    digests = [digest(each, sample) for each in (want, got)]
    for each in digests:
        finish(each)
    [gap] = gaps(*({"x": each} for each in digests))
    return gap


@pytest.mark.parametrize("shape", [(), (7,), (300,), (5, 700, 101), (1, 1_000_003)])
def test_digests_are_as_far_apart_as_their_tensors(shape, randn):
    x = randn(*shape) if shape else randn(1)[0]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(x) / 100
    assert gap_between(x, x + noise).relative() == pytest.approx(
        float(noise.norm() / x.norm()), 0.2
    )


@pytest.mark.parametrize("position", [0, 123_456, -1])
def test_one_wrong_element_in_a_million_shows(position, randn):
    x = randn(1_000_000)
    wrong = x.clone()
    wrong[position] += 1
    assert gap_between(x, wrong).relative() == pytest.approx(1e-3, 0.2)


@pytest.mark.parametrize("sample", [None, 61])
def test_the_layout_does_not_count(sample, randn):
    x = randn(900, 400)
    assert gap_between(x, x.t().contiguous().t(), sample).error == 0


@pytest.mark.parametrize("count", [1, 60, 100, 5000])
def test_a_sample_reaches_the_end_and_keeps_the_values_of_its_time(count, randn):
    x = randn(count + 2)[2:]
    before, wrong = digest(x, 61), x.clone()
    wrong[-1 - count // 10 :] += 1
    assert gap_between(x, wrong, 61).error > 0
    after = digest(x.clone(), 61)
    x.zero_()
    for each in (before, after):
        finish(each)
    assert (before.values == after.values).all()


def test_a_mask_does_not_hide_the_other_numbers_and_its_places_count(randn):
    x = randn(1000)
    x[:3] = torch.tensor([torch.finfo(x.dtype).min, torch.inf, torch.nan])
    assert gap_between(x, x.clone()).error == 0
    assert gap_between(x, torch.cat([x[:3], x[3:] * 1.01])).relative() == pytest.approx(0.01, 0.01)
    assert "NaN or infinities" in gap_between(x, x.roll(1)).describe()


def test_integers_give_the_share_that_differs(device):
    x = torch.arange(50_000, device=device)
    assert gap_between(x, x + (x % 1000 == 0)).relative() == pytest.approx(1e-3, 0.3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(0, 3),
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(400, dtype=torch.complex64).conj(),
        lambda: torch.ones(400).to(torch.float8_e4m3fn),
        lambda: torch.eye(30).to_sparse(),
        lambda: torch.ones(1).expand(500, 500) > 0,
    ],
)
def test_any_tensor_equals_itself(make):
    assert gap_between(make(), make()).error == 0


def test_a_digest_is_small():
    finish(found := digest(torch.ones(4_000_000)))
    assert len(pickle.dumps(found)) < 3000


def test_samples_share_few_allocations_in_and_out_of_inference_mode(randn):
    shelf, samples, kept = Shelf(), [randn(4096) for _ in range(40)], []
    for number, sample in enumerate(samples):
        with torch.inference_mode(number % 2 == 0):
            kept.append(shelf.keep(sample))
    assert all(map(torch.equal, kept, samples))
    assert len({each.untyped_storage().data_ptr() for each in kept}) == 3
