"""AOTAutograd's trace of the whole graph does not see the weights that blocks only read."""

from unittest import mock

import pytest
import torch

from firesteel.capture import aot
from tests.capture.blocks.stacks import (
    DEPTH,
    Block,
    Stack,
    inferred,
    reuses,
    sample,
    trained,
)
from tests.programs import compare, empty_cache, start

WEIGHTS = len(list(Block().parameters()))


def tensors_traced(program):
    """How many the last trace was given."""
    with (
        empty_cache(),
        mock.patch.object(aot, "aot_module_simplified", wraps=aot.aot_module_simplified) as spy,
    ):
        start(program, strict=True)
    return sum(map(torch.is_tensor, spy.call_args.args[1]))


def test_inference_traces_only_its_input():
    def program(compile):
        model = Stack()
        compiled = compile(model)
        before = inferred(compiled, sample())
        model.blocks[2].up.weight.data.mul_(3)
        return before, inferred(compiled, sample())

    reuses(program, [DEPTH])
    assert tensors_traced(program) == 1


@pytest.mark.parametrize("arguments", [{}, {"dynamic": True}], ids=str)
def test_training_traces_only_what_gets_a_gradient(arguments):
    def program(compile):
        model = Stack().requires_grad_(False)
        for block in model.blocks:
            block.down.bias.requires_grad_()
        x = sample().requires_grad_()
        return trained(model, compile(model), x), x.grad

    reuses(program, [DEPTH], **arguments)
    assert tensors_traced(program) == 1 + DEPTH


def test_a_frozen_weight_that_changes_before_the_backward_pass_is_an_error():
    def program(compile):
        model = Stack().requires_grad_(False)
        result = compile(model)(sample().requires_grad_())
        model.blocks[1].up.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
        return result

    reuses(program, [DEPTH])


def test_a_weight_that_the_graph_writes_to_between_calls():
    class Decaying(Stack):
        def forward(self, x):
            x = super().forward(x)
            self.blocks[1].up.weight.mul_(0.5)
            return super().forward(x)

    def program(compile):
        model = Decaying()
        return inferred(compile(model), sample()), model.state_dict()

    compare(program)


def test_inputs_that_share_memory_and_are_written_to():
    class Writing(Stack):
        def forward(self, x, first, second):
            first.add_(1)
            return super().forward(x + second[0])

    def program(compile):
        memory = sample()
        return inferred(compile(Writing()), sample(), memory[:2], memory[1:]), memory

    compare(program, rules=["overlapping_inputs"])


def test_no_weight_is_hidden_where_inputs_share_memory():
    class Summing(Stack):
        def forward(self, first, second):
            return super().forward(first + second)

    def program(compile):
        memory = sample()
        return inferred(compile(Summing()), memory[:2], memory[1:])

    reuses(program, [DEPTH])
    assert tensors_traced(program) == 2 + DEPTH * WEIGHTS


def test_a_call_that_must_be_traced_through_gets_its_weights_after_all():
    def program(compile):
        return inferred(compile(Stack()), sample())

    with mock.patch("firesteel.capture.blocks.autograd._is_like", return_value=False):
        compare(program)
        assert tensors_traced(program) == 1 + DEPTH * WEIGHTS


def test_blocks_whose_results_nothing_uses():
    class Idle(Stack):
        def forward(self, x):
            super().forward(x)
            return x.sin()

    compare(lambda compile: inferred(compile(Idle()), sample()))
