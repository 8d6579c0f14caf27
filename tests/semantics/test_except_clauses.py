"""A handler inside compiled code sees the errors that eager mode would show it."""

import pytest
import torch
import torch.nn.functional as F

from tests.programs import compare, matches_eager

LOOKUPS = (KeyError, IndexError)


def doubled(x):
    """A function with such a handler runs as Python, and those that it calls are compiled."""
    return x * 2


@matches_eager(rules=["frequent_errors"])
def test_handler_sees_an_error_in_shapes(compile):
    def product(left, right):
        try:
            return left.transpose(0, 2) @ right
        except IndexError:
            return doubled(left @ right)

    compiled = compile(product)
    return [compiled(torch.randn(shape), torch.randn(3)) for shape in [(3, 2, 2)] + [(2, 3)] * 5]


@pytest.mark.parametrize("caught", ["IndexError", "LookupError", "LOOKUPS", "errors[0]", "given"])
@pytest.mark.parametrize("lookup", ["table[index]", "table.gather(0, index)"])
def test_handler_sees_an_index_out_of_range_however_its_class_is_named(caught, lookup):
    scope = {**globals(), "errors": [Exception]}
    caught = f"({caught}, RuntimeError)" if "gather" in lookup and caught != "LOOKUPS" else caught
    scope["LOOKUPS"] += (RuntimeError,)
    source = f"""
def look_up(table, index, log, given=IndexError):
    log.append("called")
    try:
        return doubled({lookup})
    except {caught}:
        return table
"""
    exec(source, scope)

    def program(compile):
        compiled, log = compile(scope["look_up"]), []
        return [compiled(torch.randn(4), torch.tensor([1, last]), log) for last in (2, 40)], log

    compare(program, rules=["handled_op"], needs=["Handlers.at_op"])


@matches_eager(rules=["handled_op"], needs=["Handlers.at_op"])
def test_handler_sees_an_error_in_a_callee_and_a_with_block(compile):
    log = []

    def factor(matrix):
        return torch.linalg.cholesky(matrix * 4)

    def factor_or_not(matrix):
        try:
            with torch.no_grad():
                return factor(matrix)
        except KeyError:
            raise
        except (ValueError, torch.linalg.LinAlgError):
            log.append("refused")
            return matrix

    compiled = compile(factor_or_not)
    return compiled(torch.eye(2)), compiled(-torch.eye(2)), torch.is_grad_enabled(), log


def test_an_error_of_linalg_is_not_dropped_as_dead_code():
    def program(compile):
        try:
            return compile(lambda x: torch.linalg.cholesky(x * 2))(-torch.eye(2))
        except torch.linalg.LinAlgError:
            return "refused"

    compare(program, needs=["keep_linalg_checks"])


def test_handler_that_no_op_can_reach_breaks_no_graph():
    def guarded(x, index):
        try:
            picked = x[index].sin()
        except TypeError:
            return x
        finally:
            x = None
        try:
            return picked.cos()
        except Exception:
            return picked

    report, _ = compare(lambda compile: compile(guarded)(torch.randn(3), torch.tensor([1])))
    assert (report["graphs"], report["graph_breaks"]) == (1, [])


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss, torch.ops.aten.nll_loss_nd])
def test_handler_sees_a_class_out_of_range(loss):
    def scored(logits, classes):
        try:
            return doubled(loss(logits, classes))
        except (IndexError, RuntimeError):
            return logits

    def program(compile):
        return [compile(scored)(torch.randn(2, 3), torch.tensor([0, last])) for last in (2, 9)]

    compare(program, rules=["handled_op"])
