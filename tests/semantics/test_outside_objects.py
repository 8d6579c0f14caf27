"""Containers and objects that outlive a call end up as Python leaves them."""

import copy
from collections import OrderedDict, deque
from contextlib import suppress
from enum import Enum
from typing import ClassVar

import torch

from tests.programs import between, matches_eager, until

SHARED = [1]


class Box:
    pass


@matches_eager(needs=between((2, 7), (2, 15), "write_back_whole"))
def test_a_recently_used_entry_is_not_evicted(compile):
    tables = OrderedDict((name, torch.randn(4)) for name in ("short", "medium", "long"))

    def embed(tokens):
        tables.move_to_end("short")
        return tokens + tables["short"]

    return compile(embed)(torch.randn(4)), list(tables)


@matches_eager(
    rules=until((2, 8), "container_method"), needs=between((2, 13), (2, 14), "write_back_whole")
)
def test_a_set_loses_what_is_taken_from_it(compile):
    def incremented(x):
        return x + 1

    def finish(x, waiting):
        waiting -= {1}
        return incremented(x)

    waiting = {1, 2}
    return compile(finish)(torch.ones(2), waiting), sorted(waiting)


@matches_eager
def test_a_pop_keeps_the_keys_that_came_later(compile):
    take = compile(lambda x, table: x * table.pop("a"))
    tables = [{"a": 2}, {"a": 2, "b": 3}]
    return [take(torch.ones(2), table) for table in tables], [list(table) for table in tables]


@matches_eager(needs=["guard_reordering"])
def test_a_reordering_between_calls_is_seen(compile):
    factors = OrderedDict(a=2, b=3)
    oldest = compile(lambda x: x * next(iter(factors.values())))
    first = oldest(torch.ones(2))
    factors.move_to_end("a")
    return first, oldest(torch.ones(2))


@matches_eager(needs=["guard_key_order"])
def test_a_copy_has_the_order_of_this_calls_dict(compile):
    step = compile(lambda x, table: (x + 1, table.copy()))
    return [list(step(torch.ones(2), dict.fromkeys(keys, 0))[1]) for keys in ("ab", "ba")]


@matches_eager(needs=["guard_order_of_copy"])
def test_a_copy_has_the_order_of_this_modules_layers(compile):
    step = compile(lambda x, model: (x + 1, list(model._modules.copy())))
    layers = ({key: torch.nn.Identity() for key in keys} for keys in ("ab", "ba"))
    return [step(torch.ones(2), torch.nn.ModuleDict(each)) for each in layers]


@matches_eager(needs=until((2, 15), "guard_constant_dict"))
def test_a_dict_that_gains_a_key_has_another_text(compile):
    describe = compile(lambda x, table: (x + 1, bool(table), str(table)))
    return [describe(torch.ones(2), table) for table in ({}, {"a": 1})]


@matches_eager(needs=until((2, 15), "guard_missing_key"))
def test_a_key_that_raised_an_error_may_be_there_later(compile):
    def shift(x, table):
        try:
            return x + table["shift"]
        except KeyError:
            return x * 2

    return [compile(shift)(torch.ones(2), table) for table in ({}, {"shift": 5})]


@matches_eager(needs=["guard_any_alias"])
def test_an_argument_that_was_a_global_may_be_another_list_later(compile):
    def grow(x, items):
        length = len(SHARED)
        items.append(0)
        return x * length

    SHARED[:], other, step = [1], [1], compile(grow)
    step(torch.ones(2), SHARED)
    SHARED.pop()
    return step(torch.ones(2), other), len(SHARED), other


@matches_eager(needs=["guard_written_objects_apart"])
def test_two_objects_that_come_to_be_one_see_each_others_writes(compile):
    def update(x, written, read):
        written.scale = 3
        return x * read.scale

    first, second, step = Box(), Box(), compile(update)
    first.scale = second.scale = 2
    return step(torch.ones(2), first, second), step(torch.ones(2), second, second)


@matches_eager(needs=["guard_deletion"])
def test_deleting_an_attribute_twice_is_an_error_that_can_be_handled(compile):
    def forget(x, box):
        try:
            del box.cached
        except AttributeError:
            return x * 2
        return x * 3

    box, step = Box(), compile(forget)
    box.cached = 1
    return step(torch.ones(2), box), step(torch.ones(2), box)


@matches_eager(needs=["guard_deletion"])
def test_an_attribute_that_is_set_and_deleted_is_gone_whether_it_was_there_or_not(compile):
    def borrow(x, box):
        box.scratch = 2
        scaled = x * box.scratch
        del box.scratch
        return scaled

    box, step = Box(), compile(borrow)
    box.scratch = 1
    return [(step(torch.ones(2), box), list(vars(box))) for _ in range(2)]


@matches_eager(needs=between((2, 11), None, "guard_deletion"))
def test_a_slot_cannot_be_deleted_twice_in_one_call(compile):
    class Slotted:
        __slots__ = ("cached",)

    def double(x):
        return x * 2

    def forget(x):
        doubled = double(x)
        del box.cached
        with suppress(AttributeError):
            del box.cached
            doubled = x
        return doubled

    box = Slotted()
    box.cached = 1
    return compile(forget)(torch.ones(2))


@matches_eager
def test_an_object_that_is_made_and_stored_needs_no_guard(compile):
    def remember(x, table):
        table["last"] = Box()
        return x + 1

    table = {}
    return compile(remember)(torch.ones(2), table), type(table["last"])


@matches_eager(needs=until((2, 15), "guard_empty_dicts_attributes"))
def test_an_attribute_of_a_dict_without_keys_can_change(compile):
    class Settings(dict):
        scale = 2

    settings = Settings()
    step = compile(lambda x: x * settings.scale + len(settings.copy()))
    first = step(torch.ones(2))
    settings.scale = 3
    return first, step(torch.ones(2))


@matches_eager(needs=["guard_attribute_names"])
def test_a_copy_has_the_attributes_that_came_later(compile):
    box, step = Box(), compile(lambda x, box: (x + 1, copy.copy(box)))
    box.first = 1
    step(torch.ones(2), box)
    box.second = 2
    return vars(step(torch.ones(2), box)[1])


@matches_eager(needs=["guard_class_attribute"])
def test_a_change_to_a_class_between_calls_is_seen(compile):
    Mode = Enum("Mode", ["TRAIN", "TEST"])

    class Config:
        scale, name, mode = 2, "a", Mode.TRAIN
        sizes: ClassVar = [1]

    def step(x):
        Config.sizes.append(0)
        return x * Config.scale, Config.name, Config.mode.name, len(Config.sizes)

    step, results = compile(step), []
    for name, value in ("scale", 2), ("scale", 3), ("name", "b"), ("mode", Mode.TEST):
        setattr(Config, name, value)
        results.append((step(torch.ones(2)), Config.sizes.pop()))
    return results


@matches_eager(rules=between((2, 13), None, "class_attribute"), needs=["at_class_attributes"])
def test_an_instance_sees_what_was_set_on_its_class(compile):
    class Counted:
        calls = 0

        def scaled(self, x):
            return x * self.calls

    def step(x, counted):
        Counted.calls += 1
        return counted.scaled(x)

    return compile(step)(torch.ones(2), Counted())


@matches_eager(
    rules=["container_method"], needs=between((2, 13), (2, 14), "at_container_operators")
)
def test_a_repeated_deque_keeps_to_its_length(compile):
    def double(x):
        return x * 2

    def note(x, history):
        repeated = history * 3
        return double(x), list(repeated)

    return compile(note)(torch.ones(2), deque([0], maxlen=2))


@matches_eager
def test_a_property_is_deleted_by_its_own_code(compile):
    class Cache:
        scale = 2
        entry = property(lambda self: 1, None, lambda self: setattr(self, "scale", 3))

    def scaled(x, cache):
        return x * cache.scale

    def clear(x, cache):
        del cache.entry
        return scaled(x, cache)

    return compile(clear)(torch.ones(2), Cache())
