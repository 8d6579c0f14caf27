"""Rules know an op by what it is, whatever it is called, and each firing is in the report."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from firesteel import semantics
from firesteel.compat.releases import RELEASE
from firesteel.semantics.aten_ops import ops_named
from tests.programs import compare


@torch.library.custom_op("firesteel_tests::random_looking_dropout", mutates_args=())
def random_looking_dropout(x: torch.Tensor) -> torch.Tensor:
    return x + 1


torch.library.define(
    "firesteel_tests::shake", "(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
torch.library.impl("firesteel_tests::shake", "default", lambda x: x + torch.rand(x.shape))
shake = torch.ops.firesteel_tests.shake.default


random_looking_dropout.register_fake(torch.empty_like)
torch.library.register_fake(shake, torch.empty_like)


@pytest.mark.parametrize(
    ("unused", "draws"),
    [
        (torch.rand_like, True),
        (torch.ops.aten.bernoulli.default, True),
        (lambda x: x.multinomial(1), True),
        (lambda x: F.dropout1d(x), True),
        (lambda x: F.rrelu(x - 1, training=True), True),
        (shake, True),
        (random_looking_dropout, False),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False),
    ],
)
def test_an_unused_op_runs_only_if_it_draws(unused, draws):
    def step(x):
        unused(x)
        return x + torch.rand(4)

    rules = ["unused_draw"] * draws
    compare(lambda compile: (compile(step)(torch.rand(4, 4)), torch.rand(1)), rules=rules)


@pytest.mark.parametrize(
    "fill", [torch.Tensor.normal_, torch.nn.init.uniform_, torch.ops.aten.exponential_.default]
)
def test_a_random_fill_is_known_by_its_schema_and_tag(fill):
    def program(compile):
        return compile(lambda x: fill((x * 2).t()) + 1)(torch.randn(5, 40))

    compare(program, rules=["random_fill"])


def test_a_firing_has_its_line_op_and_reason():
    def noise(x):
        return x.t().clone().normal_().cos().sin()

    report, _ = compare(lambda compile: compile(noise)(torch.ones(3, 40)), rules=["random_fill"])
    assert report["eager_by_design"] == [
        {
            "file": __file__,
            "line": noise.__code__.co_firstlineno + 1,
            "reason": "A random fill follows its tensor's strides",
            "rule": "random_fill",
            "op": "normal_",
        }
    ]


def test_an_op_that_only_torchscript_would_write_with_is_no_write():
    compare(lambda compile: compile(lambda x: x.expand(3, 4).sort().values + 1)(torch.randn(4)))


def test_an_op_that_this_torch_lacks_costs_no_rule():
    assert ops_named("sin no_such_op") == {torch.ops.aten.sin}


@pytest.mark.skipif(RELEASE != (2, 13), reason="other versions lack some")
def test_every_op_that_a_rule_names_exists():
    sources = [path.read_text("utf-8") for path in Path(semantics.__file__).parent.glob("*.py")]
    calls = [node for source in sources for node in ast.walk(ast.parse(source))]
    named = [
        call.args[0].value
        for call in calls
        if getattr(getattr(call, "func", 0), "id", 0) == "ops_named"
    ]
    assert named and [name for name in " ".join(named).split() if not ops_named(name)] == []


@pytest.mark.parametrize(
    "shaped",
    [
        lambda x, noise: x.expand_as(noise),
        lambda x, noise: x.to(noise),
        lambda x, noise: x + torch.ones(noise.shape),
        lambda x, noise: x * noise.numel(),
    ],
)
def test_a_draw_that_only_gives_a_shape_still_moves_the_generator(shaped):
    def step(x):
        return shaped(x, torch.rand(len(x), 3)) + torch.rand(3)

    def program(compile):
        return compile(step, dynamic=True)(torch.ones(4, 1))

    compare(program, rules=["unused_draw"], needs=["unused_draw"] * (RELEASE != (2, 7)))
