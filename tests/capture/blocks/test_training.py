"""A reused block gives eager's gradients, also where it cannot stay one op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.blocks.stacks import (
    DEPTH,
    WIDTH,
    Block,
    Stack,
    block_of,
    inferred,
    reuses,
    sample,
    trained,
)
from tests.programs import compare, empty_cache, start, switched_off


def training(kind=Block, stack=Stack, sizes=(3,), prepare=lambda model: None):
    def program(compile):
        model = stack(kind)
        prepare(model)
        compiled = compile(model)
        return [
            trained(model, compiled, sample(n).requires_grad_()) for n in sizes
        ], model.state_dict()

    return program


@pytest.mark.parametrize("arguments", [{}, {"verify": True}, {"mode": "max-autotune"}], ids=str)
def test_gradients(arguments):
    reuses(training(), [DEPTH], **arguments)


def test_a_first_block_whose_input_needs_no_gradient_is_apart():
    def program(compile):
        model = Stack()
        return trained(model, compile(model), sample())

    reuses(program, [DEPTH - 1], again="requires_grad")


def test_frozen_blocks_among_the_others():
    reuses(
        training(prepare=lambda m: m.blocks[1::2].requires_grad_(False)), [2, 2], "requires_grad"
    )


def test_a_weight_that_all_blocks_share():
    def tie(model):
        for block in model.blocks:
            block.up = model.blocks[0].up

    compare(training(prepare=tie))


def test_sizes_that_turn_symbolic():
    reuses(training(sizes=(3, 5, 7)), [DEPTH, DEPTH])


def test_symbolic_from_the_start():
    @block_of
    def Sized(self, x):
        halves = self.mix(x).repeat(2, 1)[: len(x) // 2 + 1]
        return self.mix(x) * len(x) / 8 + halves.mean(0)

    program = training(Sized, sizes=(4, 6, 9))
    reuses(program, [DEPTH], dynamic=True)
    with switched_off("Recording.wrap_symfloat"), empty_cache():
        assert not start(program, dynamic=True)[1]["blocks_reused"]


def test_a_float_that_all_blocks_are_given_may_change():
    @block_of
    def Scaled(self, x, gain):
        return self.mix(x) * gain

    def program(compile):
        model = Stack(Scaled)
        compiled = compile(model)
        return [trained(model, compiled, sample().requires_grad_(), n / 8) for n in range(2, 7)]

    assert len(reuses(program, [DEPTH, DEPTH])["recompiles"]) == 1


@block_of
def Dropping(self, x):
    return self.mix(x) + F.dropout(x.sin(), 0.5)


def test_dropout_draws_eagers_numbers():
    reuses(training(Dropping), [DEPTH])


def by_the_module(block, x):
    return checkpoint(block, x, use_reentrant=False)


def by_its_method(block, x):
    return checkpoint(block.__call__, x, use_reentrant=False)


def by_a_closure(block, x):
    return checkpoint(lambda *inputs: block(*inputs), x, use_reentrant=False)


@pytest.mark.parametrize("call", [by_the_module, by_its_method, by_a_closure])
@pytest.mark.parametrize("kind", [Block, Dropping])
def test_checkpoints(call, kind):
    class Checkpointed(Stack):
        def forward(self, x):
            x = x * 2
            for block in self.blocks:
                x = call(block, x)
            return x

    reuses(training(kind, Checkpointed), [DEPTH])
    with switched_off("Reuse.call_checkpoint"), empty_cache():
        assert not start(training(kind, Checkpointed))[1]["blocks_reused"]


def test_autocast():
    def program(compile):
        model = Stack()
        with torch.autocast("cpu"):
            result = compile(model)(sample().requires_grad_())
        result.sum().backward()
        return [
            (each.dtype, (each * 0.02).round()) for each in (result, model.blocks[1].up.weight.grad)
        ]

    reuses(program, [DEPTH])


def test_running_statistics():
    class Normed(Block):
        def __init__(self, number):
            super().__init__(number)
            self.norm = nn.BatchNorm1d(WIDTH)

    reuses(training(Normed, sizes=(6, 6)), [DEPTH])


def test_convolutions():
    class Convolving(Block):
        def __init__(self, number):
            super().__init__(number)
            self.up = nn.Conv1d(3, 3, 3, padding=1)
            self.down = nn.Linear(WIDTH, WIDTH)

    reuses(training(Convolving), [DEPTH])


def test_a_function_with_its_own_gradient():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: -gradient)

    @block_of
    def Reversing(self, x):
        return Reversed.apply(self.mix(x))

    reuses(training(Reversing), [DEPTH])


@block_of
def TwoStreams(self, x, y):
    return x + self.down(self.up(x).relu()) + y.detach(), self.norm(y + x).sin()


@pytest.mark.parametrize("ending", [lambda x, y: x, lambda x, y: x + y.detach()])
def test_weights_behind_an_unused_result_get_no_gradient(ending):
    class Paired(Stack):
        def forward(self, x):
            x, y = x * 2, x * 3
            for block in self.blocks:
                x, y = block(x, y)
            return ending(x, y)

    reuses(training(TwoStreams, Paired), [DEPTH], again="gets no gradient")


def test_results_that_are_views_of_one_tensor():
    @block_of
    def Splitting(self, x, y):
        joined = self.mix(torch.cat([x, y]))
        return joined[: len(x)], joined[len(x) :]

    class Paired(Stack):
        def forward(self, x):
            x, y = x * 2, x * 3
            for block in self.blocks:
                x, y = block(x, y)
            return x * y

    reuses(training(Splitting, Paired), [DEPTH])


def test_gradients_that_are_passed_straight_on_stay_apart():
    class Shifting(Block):
        def __init__(self, number):
            super().__init__(number)
            self.shift = nn.Parameter(sample())

        def forward(self, x):
            return x + self.mix(x.detach()) + self.shift

    def program(compile):
        model = Stack(Shifting)
        trained(model, compile(model), sample().requires_grad_())
        return [block.shift.grad.mul_(2).clone() for block in model.blocks]

    reuses(program, [DEPTH])


def test_a_gradient_of_another_layout():
    class Turning(Stack):
        def forward(self, x):
            return super().forward(x).t().contiguous().logcumsumexp(0)

    reuses(training(stack=Turning), [DEPTH])


def test_a_block_that_writes_to_its_input():
    @block_of
    def Adding(self, x):
        x += self.mix(x * 2)
        return x

    reuses(lambda compile: inferred(compile(Stack(Adding)), sample()), [DEPTH - 1])
    reuses(training(Adding), [], again="history")


def test_a_result_that_is_written_to_afterwards():
    class Scaling(Stack):
        def forward(self, x):
            x = x * 2
            for block in self.blocks:
                x = block(x).mul_(0.5)
            return x

    reuses(training(stack=Scaling), [DEPTH])


def test_a_rule_reaches_into_a_block():
    @block_of
    def Drawing(self, x):
        torch.rand(2)
        return self.mix(x) + torch.rand(WIDTH)

    reuses(training(Drawing), [DEPTH], again="unused random draw", rules=["unused_draw"])


def test_a_block_whose_result_is_unused_still_draws():
    class Wasting(Stack):
        def forward(self, x):
            for block in self.blocks:
                block(x * 2)
            return x + torch.rand(WIDTH)

    compare(lambda compile: inferred(compile(Wasting(Dropping)), sample()), rules=["unused_draw"])


def test_each_blocks_result_may_be_returned():
    class Showing(Stack):
        def forward(self, x):
            results = [x * 2]
            for block in self.blocks:
                results.append(block(results[-1]))
            return results

    def program(compile):
        results = compile(Showing())(x := sample().requires_grad_())
        return torch.autograd.grad(results[-1].sum(), [x, *results[:-1]])

    reuses(program, [DEPTH], rules=["result_in_use"])


def test_a_second_derivative():
    def program(compile):
        x = sample().requires_grad_()
        (slope,) = torch.autograd.grad(compile(Stack())(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    compare(program, faults=["autograd"])


@pytest.mark.slow
def test_compiled_autograd():
    def program(compile):
        model, x = Stack(), sample().requires_grad_()
        loss = compile(model)(x).sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            compile(lambda: loss.backward())()
        return x.grad

    compare(program)


@block_of
def Counting(self, x):
    self.total.add_((mixed := self.mix(x)).detach().sum(0))
    return mixed


@pytest.mark.parametrize("head_is_trained", [True, False])
def test_calls_that_write_and_that_no_gradient_reaches(head_is_trained):
    class Detached(Stack):
        def forward(self, x):
            return super().forward(x).detach() * self.head

    def program(compile):
        model = Detached(Counting)
        model.head = nn.Parameter(torch.rand(WIDTH), head_is_trained)
        for block in model.blocks:
            block.total = nn.Buffer(torch.zeros(WIDTH))
        x, compiled = sample().requires_grad_(), compile(model)
        result = trained(model, compiled, x) if head_is_trained else compiled(x)
        return result, model.state_dict()

    reuses(program, [DEPTH])


def test_a_checkpoints_result_that_only_the_last_call_has_a_use_for():
    class Checkpointed(Stack):
        def forward(self, x):
            x = x * 2
            for block in self.blocks:
                other, x = checkpoint(block, x, use_reentrant=False)
            return x + other

    compare(training(block_of(lambda self, x: (x.cos(), self.mix(x))), Checkpointed))
