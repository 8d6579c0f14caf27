"""Blocks that read and write more than their arguments: caches, globals and shared objects."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.blocks.stacks import DEPTH, WIDTH, Stack, block_of, inferred, reuses, sample
from tests.programs import assert_close, compare, eagerly, empty_cache, start, switched_off


class Layer:
    def __init__(self):
        self.keys, self.length = torch.ones(2, WIDTH), 2

    def update(self, new):
        self.keys = torch.cat([self.keys, new])
        self.length += len(new)
        return self.keys


class Cache:
    def __init__(self):
        self.layers = [Layer() for _ in range(DEPTH)]

    def update(self, new, number):
        assert number < len(self.layers)
        return self.layers[number].update(new)

    def contents(self):
        return [(layer.keys, layer.length) for layer in self.layers]


@block_of
def Cached(self, x, cache):
    return self.mix(x) + cache.update(x.sin(), self.number).mean(0)


def decoding(compile):
    compiled, cache = compile(Stack(Cached)), Cache()
    return [inferred(compiled, sample(1), cache) for _ in range(4)], cache.contents()


def test_each_block_has_its_own_part_of_a_growing_cache():
    assert len(reuses(decoding, [DEPTH, DEPTH])["recompiles"]) == 1


def test_a_cache_that_is_made_inside():
    class Making(Stack):
        def forward(self, x):
            return super().forward(x, cache := Cache()), cache

    def program(compile):
        result, cache = inferred(compile(Making(Cached)), sample())
        return result, cache.contents()

    reuses(program, [DEPTH])


def test_a_model_that_runs_twice_on_one_cache():
    def program(compile):
        model, cache = Stack(Cached), Cache()
        return inferred(
            compile(lambda x: model(model(x, cache), cache)), sample()
        ), cache.contents()

    reuses(program, [DEPTH, DEPTH], again="has been changed")


def test_caches_whose_lengths_come_to_differ():
    def program(compile):
        compiled, cache = compile(Stack(Cached)), Cache()
        results = [inferred(compiled, sample(1), cache) for _ in range(3)]
        cache.layers[2].update(sample(2))
        return results, inferred(compiled, sample(1), cache), cache.contents()

    compare(program)


def test_two_blocks_that_share_one_part():
    def program(compile):
        cache = Cache()
        cache.layers[2] = cache.layers[0]
        return inferred(compile(Stack(Cached)), sample(), cache), cache.contents()

    compare(program)


def test_a_cache_that_is_written_in_place():
    @block_of
    def Filling(self, x, slots, position):
        slots[self.number].index_copy_(0, position, x.sin())
        return self.mix(x) + slots[self.number].sum(0)

    def program(compile):
        compiled, slots = compile(Stack(Filling)), [torch.zeros(5, WIDTH) for _ in range(DEPTH)]
        return [inferred(compiled, sample(1), slots, torch.tensor([n])) for n in range(3)], slots

    report = reuses(program, [DEPTH])
    assert "aten.index_copy.default" not in report["library_calls"]


def test_a_cache_that_is_a_list_of_tensors():
    @block_of
    def Replacing(self, x, keys):
        keys[self.number] = torch.cat([keys[self.number], x.sin()])
        return self.mix(x) + keys[self.number].mean(0)

    def program(compile):
        keys = [sample(2) for _ in range(DEPTH)]
        return inferred(compile(Stack(Replacing)), sample(), keys), keys

    reuses(program, [DEPTH])


def test_a_cache_that_is_passed_in_and_out():
    @block_of
    def Passing(self, x, past, number):
        present = torch.cat([past[0], x.sin()]), past[1] + 1
        return {"hidden": self.mix(x) + present[0].mean(0), "present": present, "number": number}

    class Collecting(Stack):
        def forward(self, x, pasts):
            x, presents = x * 2, []
            for number, block in enumerate(self.blocks):
                result = block(x, pasts[number], number)
                x = result["hidden"]
                presents.append((result["present"], result["number"]))
            return x, presents

    def program(compile):
        pasts = [(sample(2), sample(2)) for _ in range(DEPTH)]
        return inferred(compile(Collecting(Passing)), sample(), pasts)

    reuses(program, [DEPTH])


def holding(compile):
    @block_of
    def Holding(self, x):
        self.last = x.cos()
        return self.mix(x) + self.cache.update(x.sin()).mean(0)

    model = Stack(Holding)
    for block in model.blocks:
        block.cache = Layer()
    result = inferred(compile(model), sample())
    return result, [(block.last, block.cache.keys) for block in model.blocks]


def test_a_cache_that_each_block_holds():
    reuses(holding, [DEPTH])


def test_a_block_that_reads_the_first_part_as_well_as_its_own():
    @block_of
    def Peeking(self, x, cache):
        return self.mix(x) + cache.layers[self.number].keys.sum() - cache.layers[0].keys.mean()

    def program(compile):
        cache = Cache()
        for layer in cache.layers:
            layer.keys = sample(2)
        return inferred(compile(Stack(Peeking)), sample(), cache)

    reuses(program, [], again="two ways")


FIRST = torch.linspace(0, 1, 3 * WIDTH).reshape(3, WIDTH)


def from_a_global(run):
    return run(FIRST, lambda: FIRST)


def from_a_closure(run):
    x = FIRST * 2
    return run(x, lambda: x)


def from_an_object(run):
    holder = Layer()
    holder.keys = FIRST * 2
    return run(holder.keys, lambda: holder.keys)


OUTSIDE = SimpleNamespace(x=FIRST + 1)


def from_an_outside_object(run):
    return run(OUTSIDE.x, lambda: OUTSIDE.x)


def from_a_list(run):
    held = [FIRST * 2]
    return run(held[0], lambda: held[0])


@pytest.mark.parametrize(
    "way", [from_a_global, from_a_closure, from_an_object, from_an_outside_object, from_a_list]
)
def test_the_first_blocks_input_may_also_reach_every_block_another_way(way):
    @block_of
    def Anchored(self, x, first):
        return self.mix(x) + first()

    def program(compile):
        blocks = Stack(Anchored).blocks

        def run(x, first):
            for block in blocks:
                x = block(x, first)
            return x

        return inferred(compile(lambda _: way(run)), sample())

    assert [block["calls"] for block in compare(program)[0]["blocks_reused"]] == [DEPTH - 1]


def test_every_block_may_use_the_first_ones_weight():
    @block_of
    def Borrowing(self, x, model):
        return self.mix(x) * model.blocks[0].norm.weight

    def program(compile):
        model = Stack(Borrowing)
        for block in model.blocks:
            nn.init.normal_(block.norm.weight)
        return inferred(compile(lambda x: model(x, model)), sample())

    compare(program)


STEP = 0


def by_an_attribute(state, number):
    state.holder.length = number // 2


def by_a_dict(state, number):
    state.options["gain"] = number // 2


def by_a_list(state, number):
    state.gains.append(number // 2)


def by_a_global(_state, number):
    global STEP
    STEP = number // 2


def by_the_block_itself(state, number):
    if number >= 2:
        state.model.blocks[number].norm.eps = 0.5


def between_blocks(change):
    @block_of
    def Reading(self, x, state):
        return self.mix(x) + state.holder.length + state.options["gain"] + state.gains[-1] + STEP

    def program(compile):
        global STEP
        STEP, model = 0, Stack(Reading)
        state = Layer()
        vars(state).update(holder=Layer(), options={"gain": 0}, gains=[0], model=model)

        def run(x):
            for number, block in enumerate(model.blocks):
                change(state, number)
                x = block(x * 1, state)
            return x

        return inferred(compile(run), sample())

    return program


@pytest.mark.parametrize(
    "change", [by_an_attribute, by_a_dict, by_a_list, by_a_global, by_the_block_itself]
)
def test_what_changes_between_two_blocks_is_seen_by_the_second(change):
    compare(between_blocks(change))


def counting(compile):
    @block_of
    def Counting(self, x, state):
        state.length += 1
        state.keys = state.keys + x.mean()
        return self.mix(x) * state.length

    state = Layer()
    return inferred(compile(Stack(Counting)), sample(), state), state.keys, state.length


def collecting(compile):
    @block_of
    def Collecting(self, x, found):
        found.append(x.sum())
        return self.mix(x)

    found = []
    return inferred(compile(Stack(Collecting)), sample(), found), found


def noting(compile):
    @block_of
    def Noting(self, x, state):
        state.keys = x.sin()
        return self.mix(x)

    return inferred(compile(Stack(Noting)), sample(), state := Layer()), state.keys


def test_the_last_block_to_set_an_attribute_has_the_last_word():
    compare(noting)


def test_blocks_that_count_in_one_object():
    compare(counting)


def test_blocks_that_fill_one_list_are_traced_anew():
    reuses(collecting, [], again="changes a list")


def test_a_block_may_set_a_shared_attribute_for_a_while():
    @block_of
    def Borrowing(self, x, state):
        old, state.length = state.length, 5
        x = self.mix(x) * state.length
        state.length = old
        return x

    reuses(lambda compile: inferred(compile(Stack(Borrowing)), sample(), Layer()), [DEPTH])


@pytest.mark.parametrize(
    ("patch", "program"),
    [
        ("Recording.inline", between_blocks(by_a_dict)),
        ("Recording.has_pending", between_blocks(lambda s, n: n and by_an_attribute(s, n))),
        ("Recording.load_attr", between_blocks(by_an_attribute)),
        ("Recording.store_attr", noting),
        ("Recording.mutation", collecting),
    ],
)
def test_guards_alone_would_take_these_blocks_to_be_alike(patch, program):
    with (
        switched_off(patch),
        empty_cache(),
        pytest.raises((AssertionError, ValueError)),
    ):
        assert_close(start(program)[0], eagerly(program))


def test_guards_alone_would_tell_layers_apart_by_their_number():
    with switched_off("Recording.wrap"), empty_cache():
        assert ".number" in start(decoding)[1]["blocks_retraced"][0]["reason"]


def test_an_op_that_can_fail_is_not_taken_out_of_its_try_block():
    @block_of
    def Looking(self, x, rows):
        return self.mix(x) + F.embedding(rows, self.up.weight)

    def program(compile):
        blocks = Stack(Looking).blocks

        def run(x, good, bad):
            x = blocks[1](blocks[0](x * 2, good), good)
            with contextlib.nullcontext():
                try:
                    return blocks[2](x, bad)
                except IndexError:
                    return -x

        return inferred(compile(run), sample(), torch.tensor([0, 1, 2]), torch.tensor([0, 1, 99]))

    compare(program, rules=["handled_op"])


def test_blocks_that_return_nothing_write_once():
    @block_of
    def Adding(self, x):
        self.total.add_(self.mix(x).sum(0))

    class Adders(Stack):
        def forward(self, x):
            for block in self.blocks:
                block(x)
            return x.sin()

    def program(compile):
        model = Adders(Adding)
        for block in model.blocks:
            block.total = nn.Buffer(torch.zeros(WIDTH))
        return inferred(compile(model), sample()), model.state_dict()

    reuses(program, [DEPTH])


def test_a_weight_that_a_block_holds_and_only_the_model_reads():
    class Gated(Stack):
        def forward(self, x):
            x = x * 2
            for block in self.blocks:
                x = block(x) * block.gate
            return x

    def program(compile):
        model = Gated(block_of(lambda self, x: self.mix(x) + self.shift))
        for block in model.blocks:
            block.shift, block.gate = (nn.Parameter(torch.rand(WIDTH)) for _ in range(2))
        return inferred(compile(model), sample())

    reuses(program, [DEPTH])
