"""Smaller sizes for a case. Each is a guess, and eager mode rejects those that make no sense."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from firesteel.minify.case import Case, ScalarSpec, Spec, TensorSpec

# PyTorch treats sizes of 0 and 1 specially, and never as symbolic.
SMALLEST = 2
# A smaller number in an op's arguments is more likely a dimension than a size.
_SMALLEST_LITERAL = 5
_INTEGER = re.compile(r"(?<![\w.'\":])(?<!e-)(?<!e\+)\d+(?![\w.])")


def sizes_of(case: Case) -> list[int]:
    """Largest first."""
    sizes = {size for spec in case.tensors.values() for size in spec.shape}
    sizes.update(int(s.value) for _, s in case.inputs if isinstance(s, ScalarSpec) and s.symbolic)
    return sorted((size for size in sizes if size > SMALLEST), reverse=True)


def smaller_cases(case: Case, size: int) -> Iterator[Case]:
    """The case with `size` made smaller, the boldest guess first."""
    for smaller in _ladder(size):

        def exactly(number: int, smaller: int = smaller) -> int:
            return smaller if number == size else number

        def with_multiples(number: int, smaller: int = smaller) -> int:
            return number // size * smaller if number % size == 0 else number

        yield _resized(case, exactly, in_code=False)
        yield _resized(case, exactly, in_code=True)
        yield _resized(case, with_multiples, in_code=True)


def narrower_cases(case: Case, name: str, dim: int) -> Iterator[Case]:
    """The case with one dimension made smaller, whose size others may have only by chance."""
    spec = case.tensors[name]
    for smaller in _ladder(spec.shape[dim]):
        shape = (*spec.shape[:dim], smaller, *spec.shape[dim + 1 :])
        yield case.with_specs({name: _reshaped(spec, shape)})


def _ladder(size: int) -> Iterator[int]:
    """Powers of two and their successors, since many faults need a whole vector or a tail."""
    power = SMALLEST
    while power < size:
        yield from (rung for rung in (power, power + 1) if rung < size)
        power *= 2


def _resized(case: Case, resize: Callable[[int], int], in_code: bool) -> Case:
    def new_spec(spec: Spec) -> Spec:
        if isinstance(spec, TensorSpec):
            return _resized_tensor(spec, resize, case)
        is_size = spec.symbolic or (in_code and type(spec.value) is int)
        return replace(spec, value=resize(int(spec.value))) if is_size else spec

    def new_literal(match: re.Match[str]) -> str:
        return str(resize(int(match[0]))) if int(match[0]) >= _SMALLEST_LITERAL else match[0]

    specs = [*case.inputs, *((step.name, step.spec) for step in case.steps)]
    case = case.with_specs({name: new_spec(spec) for name, spec in specs if spec is not None})
    if not in_code:
        return case
    steps = [replace(step, code=_INTEGER.sub(new_literal, step.code)) for step in case.steps]
    return replace(case, steps=tuple(steps))


def _resized_tensor(spec: TensorSpec, resize: Callable[[int], int], case: Case) -> TensorSpec:
    # Integers may be indices into any size that they fit, and must still fit it afterwards.
    low, high = spec.bounds
    limits = [resize(size) - 1 for size in sizes_of(case) if high < size]
    high = min([high, *limits])
    spec = replace(spec, bounds=(min(low, high), high))
    return _reshaped(spec, tuple(map(resize, spec.shape)))


def _reshaped(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    if shape == spec.shape:
        return spec
    # What an offset can change is alignment.
    return replace(spec, shape=shape, strides=_strides_like(spec, shape), offset=spec.offset % 16)


def _strides_like(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides in the same order, with the same broadcasts, gaps and overlaps."""
    strides = list(spec.strides)
    old_extent = extent = 1
    for dim in sorted(range(len(shape)), key=lambda d: (spec.strides[d], spec.shape[d], -d)):
        old = spec.strides[dim]
        if old == 0:
            continue
        if old == old_extent:
            strides[dim] = extent
        elif old < old_extent:
            strides[dim] = min(old, max(extent - 1, 1))
        else:
            strides[dim] = extent + 1 if old % old_extent else extent * 2
        old_extent, extent = old * max(spec.shape[dim], 1), strides[dim] * max(shape[dim], 1)
    return tuple(strides)
