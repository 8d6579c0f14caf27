"""Python that Dynamo alone would silently give another meaning."""

import subprocess
import sys
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import firesteel
from firesteel.compat.releases import RELEASE
from tests.marks import since
from tests.programs import between, compare, leaf, matches_eager, until


@matches_eager(needs=["guard_method", "guard_found_method", "guard_forward"])
def test_methods_replaced_on_a_class_take_effect(compile):
    class Scale(nn.Module):
        def factor(self):
            return 2

        def forward(self, x):
            return x * self.factor()

    model, x = nn.Sequential(Scale()), torch.randn(3)
    run = compile(lambda x: model(x))
    results = [run(x)]
    Scale.factor = lambda self: 3
    results.append(run(x))
    Scale.forward = lambda self, x: x + self.factor()
    return [*results, run(x)]


@matches_eager(needs=["keep_maxlen"])
def test_a_history_keeps_to_its_length(compile):
    history = deque(maxlen=2)

    def double(x):
        return x * 2

    def smooth(x):
        history.append(double(x))
        return sum(history)

    step = compile(smooth)
    return [step(torch.randn(3)) for _ in range(4)]


def test_a_history_keeps_to_its_length_after_another_backend_has_compiled():
    source = """
import collections, torch, firesteel
torch.compile(lambda xs: xs[0] + 1, backend="eager")([torch.ones(1)])
history = collections.deque(maxlen=2)
step = firesteel.compile(lambda x: history.append(x * 2) or sum(history), strict=True)
print([step(torch.ones(1)).item() for _ in range(4)])
"""
    ended = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert ended.stdout.strip() == "[2.0, 4.0, 4.0, 4.0]", ended.stderr


@matches_eager(needs=["dynamo.use_numpy_random_stream"])
def test_numpy_draws_from_its_own_generator(compile):
    np.random.seed(0)
    jitter = compile(lambda x: x + torch.from_numpy(np.random.randn(3)))
    return jitter(torch.ones(3)), torch.rand(2)


@matches_eager(rules=["numpy_scalar"], needs=["at_numpy_scalars"])
def test_a_numpy_scalar_promotes_as_a_number_does(compile):
    def total(x):
        return x.float().sum()

    scale = compile(lambda x, factor: (x * factor, total(x) / factor))
    return scale(torch.arange(3), np.float64(0.1))


@matches_eager(rules=["unused_gradients"], needs=["at_custom_gradients"])
def test_a_backward_that_asks_to_see_unused_results_sees_them(compile):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(context, first, second):
            return first if second is None else first * 100

    x = leaf(3)
    return torch.autograd.grad(compile(lambda x: Pair.apply(x)[0].sin())(x).sum(), x)


def test_an_assert_on_data_raises_an_assertion_error():
    namespace = {"__name__": __name__}  # pytest would respell an `assert` in this file
    exec("def root(x):\n    assert x.min() >= 0, 'negative'\n    return x.sqrt()", namespace)
    root = firesteel.compile(namespace["root"], strict=True, fullgraph=True)
    root(torch.ones(2))
    with pytest.raises(AssertionError, match="negative"):
        root(-torch.ones(2))


@matches_eager(rules=["padded_encoder"], needs=between((2, 10), None, "at_padded_encoders"))
def test_an_encoder_gives_zeros_for_padding_in_inference(compile):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        encode = compile(lambda x: encoder(x * 2, src_key_padding_mask=padding) + 1)
        return encode(torch.randn(2, 3, 8))


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        (lambda number: f"{number}", []),
        (lambda number: f"{number:.2f}", ["format_symbolic_field"]),
        (lambda number: f"loss {number:>8} {number!r:.3}", []),
        (lambda number: format(number, "07.1f") + format(number), ["respell_format"]),
    ],
)
@pytest.mark.parametrize("numbers", [(1.25, 12.3456, 123.456), (3, 4, 5000)])
def test_a_changing_number_is_formatted_as_in_python(text, needs, numbers):
    def program(compile):
        describe = compile(lambda x, number: (x + 1, text(number)))
        return [describe(torch.ones(2), number) for number in numbers]

    compare(program, needs=between((2, 7), None, *needs))


@since(2, 10, lacking="a way to trace torch.full of a tensor")
@pytest.mark.parametrize("value", [2**40 + 1, True, 1.5])
def test_a_tensor_that_is_filled_with_a_scalar_tensor_has_eagers_type(value):
    def fill(value):
        return torch.full([3], value), torch.full([3], fill_value=value, dtype=torch.float64)

    compare(
        lambda compile: compile(fill)(torch.tensor(value)),
        needs=[] if value == 1.5 else ["infer_fill_type"],
    )


@matches_eager(needs=["choose_among_mixed_numbers"])
def test_the_least_of_an_integer_and_a_float_keeps_its_type(compile):
    clip = compile(lambda x, step: x * min(step, 2.5))
    return [clip(torch.arange(3), step) for step in (3, 2, 1, 4)]


@matches_eager(needs=["choose_among_mixed_numbers"])
def test_the_greatest_of_a_number_and_a_tuple_is_pythons_error(compile):
    widen = compile(lambda x, sizes: (x + 1, max(sizes)), dynamic=True)
    with pytest.raises(TypeError, match="not supported between"):
        widen(torch.ones(3), [3, 2, (1, "a")])
    return widen(torch.ones(3), [3, 2])


@matches_eager(needs=until((2, 13), "compare_every_item"))
def test_a_constant_is_found_among_symbolic_sizes(compile):
    def scale(x):
        # Torch 2.14 fails to trace a search among conditions.
        conditions = [size == 8 for size in x.shape] if RELEASE != (2, 14) else []
        found = 8 in x.shape, (8, 2) in [x.shape], True in conditions
        return x * sum(found), {4, 8}.difference(x.shape)

    scale = compile(scale)
    return [scale(torch.ones(rows, 2)) for rows in (3, 5, 8, 4, 8)]


@since(2, 7, lacking="a way to trace a search among objects")
@matches_eager(needs=["compare_every_item"])
def test_a_constant_is_found_among_tensors_and_objects_that_equal_it(compile):
    class Token:
        def __init__(self, text):
            self.text = text

        def __eq__(self, other):
            return self.text == other

    def step(x, tokens):
        y = x + ("end" in tokens) + (None in [x, x])
        return y, repr(3 in [x.sum()])

    return compile(step)(torch.ones(3), [Token("start"), Token("end")])


@matches_eager(needs=["order_sets_by_hash"])
def test_a_new_set_is_iterated_in_pythons_order(compile):
    return compile(lambda x, dims: [x * dim for dim in set(dims)])(torch.ones(2), [3, 1, 2])


@matches_eager(needs=["order_sets_by_hash", "extend_as_by_iterating"])
def test_a_new_set_is_unpacked_in_pythons_order(compile):
    def step(x, dims):
        first, *others = set(dims)
        return x * first, others, [*set(dims)]

    return compile(step)(torch.ones(2), [3, 1, 2])


@matches_eager(needs=["extend_as_by_iterating"])
def test_a_new_set_is_added_to_a_list_in_pythons_order(compile):
    def double(x):
        return x * 2

    def step(x, dims):
        dims += set(dims)
        return double(x), dims

    return compile(step)(torch.ones(2), [3, 1, 2])


@matches_eager(rules=["container_method"], needs=until((2, 13), "at_container_methods"))
def test_a_set_pops_pythons_element_and_a_deques_copy_is_bounded(compile):
    def step(x, waiting, history):
        return x * waiting.pop(), history.copy().maxlen

    return compile(step)(torch.ones(2), {1, 2, 3}, deque([1], maxlen=2))


@matches_eager(
    rules=["escaping_generator"],
    needs=[*between((2, 9), None, "at_escaping_generators"), *until((2, 6), "at_lazy_objects")],
)
def test_a_generator_that_is_returned_has_not_run_yet(compile):
    def doublings(x):
        for _ in range(3):
            yield x.mul_(2)

    def scaled(x):
        return x * 3

    x = torch.ones(2)
    first, steps = compile(lambda x: (scaled(x), doublings(x)))(x)
    return first, x.clone(), next(steps).clone()


@since(2, 7, lacking="generators that are traced as they are used")
@matches_eager(rules=["escaping_generator"], needs=["at_returned_generators"])
def test_a_generator_expression_that_is_the_result_has_not_run_yet(compile):
    def doubled(x):
        return x.mul_(2)

    def doublings(x):
        doubled(x)
        return (x.mul_(2) for _ in range(3))

    steps = compile(doublings)(x := torch.ones(2))
    return x.clone(), next(steps).clone()


@matches_eager(rules=["function_attribute"], needs=["at_function_lookups"])
def test_an_inner_function_is_found_to_be_callable(compile):
    def step(x):
        def scale():
            return x

        y = x + 1
        return y * (scale() if hasattr(scale, "__call__") else 3)  # noqa: B004

    return compile(step)(torch.ones(2))


@matches_eager(
    rules=["function_attribute"], needs=between((2, 12), (2, 13), "at_function_attributes")
)
def test_an_inner_function_has_a_class(compile):
    def double(x):
        return x * 2

    def step(x):
        def inner():
            pass

        try:
            kind = inner.__class__.__name__
        except AttributeError:
            kind = None
        return double(x), kind

    return compile(step)(torch.ones(2))
