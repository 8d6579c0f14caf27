import functools

import numpy as np
import pytest
import torch

from firesteel.ir.dtypes import DType
from firesteel.targets.cpu.build import build
from firesteel.targets.cpu.builder import SCALAR
from firesteel.targets.cpu.convert import ELEMENT, convert
from tests.targets.cpu.elementwise import FOREIGN, HOST, PLAIN, apply, source_of

NARROW = [dtype for dtype in DType if dtype.is_narrow]


def in_torch(dtype):
    return getattr(torch, dtype.name)


def storage(dtype):
    return dtype.name if dtype.is_float and not dtype.is_narrow else f"int{8 * dtype.size}"


@functools.cache
def samples(dtype):
    """Every value of a small type. For the others, random bits and each side of every tie."""
    if dtype is DType.bool:
        return torch.tensor([False, True])
    if dtype.size <= 2:
        return (
            torch.arange(256**dtype.size).to(getattr(torch, storage(dtype))).view(in_torch(dtype))
        )
    random = np.random.default_rng(0)
    bits = random.integers(-(2**63), 2**63, 20_000).astype(f"int{8 * dtype.size}")
    if not dtype.is_float:
        shifted = bits >> random.integers(0, 8 * dtype.size, len(bits)).astype(bits.dtype)
        return torch.from_numpy(shifted).view(in_torch(dtype))
    exact = torch.cat([samples(narrow).float() for narrow in NARROW])
    ties = [exact]
    for narrow in NARROW:
        ordered = samples(narrow).double().unique()
        ties.append(((ordered[1:] + ordered[:-1]) / 2).float())
    points = torch.cat([*ties, torch.tensor([464.0, 61440.0, 65520.0])]).to(in_torch(dtype))
    near = [points.nextafter(torch.full_like(points, end)) for end in (-torch.inf, torch.inf)]
    return torch.cat([points, *near, torch.from_numpy(bits).view(in_torch(dtype))])


def converted(tensor, source, target, **machine):
    def body(bits):
        result = convert(bits.cast("trunc", ELEMENT[source]), source, target)
        return result.cast("zext", "i8") if target is DType.bool else result

    array = tensor.view(getattr(torch, storage(source))).numpy()
    return torch.from_numpy(apply(body, [array], storage(target), **machine)).view(in_torch(target))


def assert_as_torch(source, target, **machine):
    tensor = samples(source)
    if source.is_float and target.is_integer:  # C++ defines no more than this
        inside = (tensor.double() > target.lowest - 1.0) & (tensor.double() < target.highest + 1.0)
        tensor = tensor.view(getattr(torch, storage(source)))[inside].view(tensor.dtype)
    ours, expected = converted(tensor, source, target, **machine), tensor.to(in_torch(target))
    is_nan = expected.double().isnan()
    assert torch.equal(ours.double().isnan(), is_nan), (source, target)
    bits = getattr(torch, f"int{8 * target.size}")
    assert torch.equal(ours.view(bits)[~is_nan], expected.view(bits)[~is_nan]), (source, target)


@pytest.mark.parametrize("source", DType, ids=str)
def test_every_pair_of_types_converts_as_in_torch(source):
    for target in DType:
        assert_as_torch(source, target)


@pytest.mark.parametrize(("chip", "lanes"), [(HOST, SCALAR), (PLAIN, SCALAR), (PLAIN, 4)])
def test_narrow_floats_convert_alike_in_scalars_and_in_software(chip, lanes):
    for narrow in NARROW:
        for wide in (DType.float32, DType.float64, DType.int64):
            assert_as_torch(narrow, wide, chip=chip, lanes=lanes)
            assert_as_torch(wide, narrow, chip=chip, lanes=lanes)


def test_floats_out_of_range_become_the_integers_of_x86():
    floats = torch.tensor([-1.5, 300.0, 3e9, float("nan"), float("inf")])
    assert converted(floats, DType.float32, DType.uint8).tolist() == [255, 44, 0, 0, 0]
    assert converted(floats, DType.float32, DType.int32).tolist() == [-1, 300] + [-(2**31)] * 3


@pytest.mark.parametrize("chip", FOREIGN, ids=lambda chip: chip.triple)
def test_other_chips_need_no_helper_from_a_compiler_runtime(chip):
    def round_trips(value):
        for narrow in NARROW:
            value = convert(convert(value, DType.float64, narrow), narrow, DType.int64)
            value = convert(value, DType.int64, DType.float64)
        return value

    for lanes in (SCALAR, 8):
        code = build(source_of(round_trips, ["double"], lanes, chip), chip)
        assert not any(helper in code for helper in (b"__trunc", b"__extend", b"__fix", b"__gnu"))
