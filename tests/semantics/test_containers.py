"""A container is read, copied and compared as Python does it, whatever it held before."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial

import pytest
import torch

from firesteel.compat.releases import RELEASE
from tests.programs import between, compare, matches_eager, until

# The first, then with another key, another order, one more key, and none.
CONTENTS = {"a": 1, "b": 2}, {"a": 1, "d": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 2, "c": 3}, {}


def extended(container, items):
    container.extend(items)
    return list(container)


def added_to(items, more):
    items += more
    return items


def reading(read, kind=dict):
    def program(compile):
        step = compile(lambda x, table: (x + 1, read(table)))
        return [step(torch.ones(2), kind(each)) for each in CONTENTS]

    return program


READERS = {
    "list": (lambda table: list(table), ["extend_as_by_iterating"]),
    "star": (lambda table: [0, *table], ["extend_as_by_iterating"]),
    "+=": (lambda table: added_to([], table), []),
    "deque": (lambda table: extended(deque(), table), []),
    "fromkeys": (
        lambda table: list(dict.fromkeys(table)),
        between((2, 16), None, "guard_keys_at_methods"),
    ),
    "get": (lambda table: table.get("b"), between((2, 16), None, "guard_keys_at_methods")),
    "|": (
        lambda table: list(table | {"z": 0}),
        between((2, 11), (2, 11), "guard_keys_at_builtins"),
    ),
    "zip": (lambda table: list(zip(table, "xy", strict=False)), []),
    "reversed": (lambda table: list(reversed(table)), until((2, 6), "guard_order_on_entry")),
}


@pytest.mark.parametrize("name", READERS)
def test_a_dict_is_read_with_the_keys_that_it_has_now(name):
    read, needs = READERS[name]
    compare(reading(read), needs=needs)


@matches_eager(needs=between((2, 11), (2, 13), "guard_keys_at_builtins"))
def test_a_dicts_text_has_the_keys_that_it_has_now(compile):
    step = compile(lambda x, table: (x + 1, repr(table)))
    return [step(torch.ones(2), dict.fromkeys(each)) for each in CONTENTS]


def test_a_defaultdict_is_copied_with_the_keys_that_it_has_now():
    compare(reading(lambda table: list(table.copy()), partial(defaultdict, int)))


def test_a_view_of_keys_is_read_in_the_order_that_it_has_now():
    program = reading(tuple, lambda each: each.keys())
    compare(program, needs=between((2, 7), (2, 13), "guard_order_on_entry"))


@matches_eager(needs=["make_starred_target_a_list"])
def test_a_starred_target_is_a_list(compile):
    def split(x):
        pair, *rest, last = (1, 2), *x.shape
        *nothing, (first, *others) = (pair,)
        rest.append(last)
        return x.view(rest) + 1, [type(each) for each in (pair, rest, nothing, others)], first

    return compile(split)(torch.ones(2, 3))


@pytest.mark.skipif(RELEASE < (2, 7), reason="that torch leaves it to Python")
@matches_eager(needs=between((2, 7), (2, 11), "compare_types_of_sequences"))
def test_a_list_equals_no_tuple_and_no_size(compile):
    def scaled(x, sizes):
        answers = x.shape == sizes, sizes != (2, 3), x.shape == (2, 3), sizes == [2, 3]
        return x * sum(answers), answers

    return compile(scaled)(torch.ones(2, 3), [2, 3])


class Table(dict):
    pass


class History(list):
    pass


class Names(set):
    pass


class Recent(OrderedDict):
    pass


class Cached:
    def __init__(self, contents):
        self.contents, self.cache = contents, "warm"

    def __getstate__(self):
        return {"contents": self.contents, "cache": None}

    def __iter__(self):
        return iter([*self.contents, str(self.cache)])


@pytest.mark.skipif(not (2, 12) <= RELEASE <= (2, 15), reason="this torch does not trace it so")
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("kind", [Table, Counter, Recent, History, Names, Cached])
def test_a_copy_has_its_originals_items_and_state(kind, copied):
    def program(compile):
        step = compile(lambda x, held: (x + 1, copied(held)))
        x, made = step(torch.ones(2), kind(CONTENTS[0]))
        return x, type(made), sorted(made)

    compare(program, rules=["copied_object"], needs=["at_copies"])


@pytest.mark.skipif(RELEASE < (2, 7), reason="a limit of that torch")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (Recent, lambda held: held.copy()),
        (Recent, lambda held: held | held),
        (History, lambda held: held * 2),
        (Names, lambda held: Names(held)),
    ],
    ids=["copy", "|", "*", "constructor"],
)
def test_what_is_made_of_a_subclass_has_its_type_and_items(kind, make):
    def program(compile):
        x, made = compile(lambda x, held: (x + 1, make(held)))(torch.ones(2), kind(CONTENTS[0]))
        return x, type(made), sorted(made)

    compare(program, rules=["container_method"])
