"""Functions see each other's variables in just those calls in which they share them."""

import pytest
import torch

from tests.programs import compare, matches_eager


@matches_eager(needs=["reach_closure"])
def test_a_new_context_manager_updates_the_dict_of_its_closure(compile):
    usage = {"blocks": 0}

    class Counted:
        def __enter__(self):
            usage["blocks"] += 1

        def __exit__(self, *error):
            return False

    def block(hidden):
        with Counted():
            return hidden.tanh() * 3

    step = compile(block)
    return [step(torch.randn(5)) for _ in range(3)], usage["blocks"]


in_both_orders = pytest.mark.parametrize(
    "turns", [(True, False, True), (False, True, False)], ids=["cease", "begin"]
)


def variable(value):
    def put(new):
        nonlocal value
        value = new

    def read():
        return value

    def put_and_read(x, read):
        nonlocal value
        value += 3
        return x + read()

    def read_after(x, put):
        put(3)
        return x + value

    def read_twice(x, read):
        return x * value + read()

    def after_a_break(x, read):
        nonlocal value
        x = x.sin()
        torch._dynamo.graph_break()
        value += 3
        return x + read()

    def through_others(x, put, read):
        before = value
        put(before + 3)
        return x + read()

    return locals()


@in_both_orders
@pytest.mark.parametrize("old, new", [(0, 3), (torch.nn.Tanh, torch.nn.ReLU)])
def test_one_function_writes_what_another_reads(turns, old, new):
    def put_and_read(x, put, read):
        put(new)
        return x + 1, read()

    def program(compile):
        compiled, results = compile(put_and_read), []
        for is_shared in turns:
            first = variable(old)
            second = first if is_shared else variable(old)
            results.append(compiled(torch.ones(2), first["put"], second["read"]))
        return results

    compare(program, needs=["reach_closure" if turns[0] else "guard_written_cells"])


@in_both_orders
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("step, given", [("put_and_read", "read"), ("read_after", "put")])
def test_the_written_variable_is_the_compiled_functions_own(turns, fullgraph, step, given):
    def program(compile):
        results = []
        for is_shared in turns:
            own = variable(0)
            other = own if is_shared else variable(0)
            result = compile(own[step], fullgraph=fullgraph)(torch.ones(2), other[given])
            results.append((result, own["read"](), other["read"]()))
        return results

    compare(program, rules=["other_sharing"], needs=["guard_written_cells"])


@matches_eager(rules=["other_sharing"], needs=["guard_written_cells"])
def test_the_code_after_a_break_ceases_to_share(compile):
    own, other = variable(0), variable(0)
    step, results = compile(own["after_a_break"]), []
    for each in own, other:
        own["put"](0)
        results.append(step(torch.ones(2), each["read"]))
    return results


@matches_eager(needs=["reach_closure"])
def test_the_reader_leaves_a_variable_that_the_writer_still_shares(compile):
    own, other = variable(0), variable(0)
    step, results = compile(own["through_others"]), []
    for each in own, other:
        own["put"](0)
        results.append(step(torch.ones(2), own["put"], each["read"]))
    return results


@matches_eager
def test_new_closures_that_share_alike_stay_compiled(compile):
    made = [variable(0) for _ in range(12)]
    return [compile(each["put_and_read"])(torch.ones(2), each["read"]) for each in made]


@matches_eager(needs=["reach_closure"])
def test_a_variable_that_is_only_read_ceases_to_be_shared(compile):
    own = variable(2)
    step = compile(own["read_twice"])
    return [step(torch.ones(2), each["read"]) for each in (own, variable(5), own)]


def plainly_wrapped(function):
    return lambda x: function(x)


@pytest.mark.parametrize("decorator", [plainly_wrapped, torch.no_grad()], ids=["own", "torch"])
def test_one_decorator_comes_to_wrap_two_functions(decorator):
    def both(x, first, second):
        return first(x) + second(x)

    def program(compile):
        sin, cos = decorator(lambda x: x.sin()), decorator(lambda x: x.cos())
        return [compile(both)(torch.ones(2), sin, second) for second in (sin, cos)]

    compare(program)


@matches_eager(rules=["other_sharing"])
def test_a_call_that_shares_otherwise_writes_and_draws_once(compile):
    def make(count):
        def step(x, read):
            nonlocal count
            count += 1
            return x.add_(1) + read() + torch.rand(2)

        return step, lambda: count

    results, x = [], torch.ones(2)
    for is_shared in True, False:
        step, read = make(0)
        results.append(compile(step)(x, read if is_shared else make(0)[1]))
    return results, x
