"""Python's own random numbers. Each public function is a row of `compat/patches.py`.

Dynamo makes a draw a 0-d tensor, which is no number, and copies a generator's state into its code.
"""

import copy
import random
import warnings
from typing import Any

import torch
from torch._dynamo.source import RandomValueSource
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy

from firesteel.compat.patching import Original
from firesteel.reporting.journal import Journal
from firesteel.semantics.graph_breaks import break_graph
from firesteel.semantics.rules import EagerRule


def at_draws(journal: Journal, _original: Original, tx: Any, draw: Any, *call: Any) -> Any:
    """Where a break is an error, the number is drawn before the graph and is unknown to tracing."""
    args, named = call[:2]
    is_constant = all(each.is_python_constant() for each in (*args, *named.values()))
    if not (is_constant and tx.one_graph):
        break_graph(journal, EagerRule.PYTHON_RANDOM, draw)
    args = [each.as_python_constant() for each in args]
    named = {name: each.as_python_constant() for name, each in named.items()}
    example = getattr(copy.copy(draw.__self__), draw.__name__)(*args, **named)
    if max(map(abs, [example, *args, *named.values()])) >= 2**63:
        break_graph(journal, EagerRule.PYTHON_RANDOM, draw)
    source = RandomValueSource(len(tx.output.random_calls))
    tx.output.random_calls.append((draw, args, named))
    dtype = torch.float64 if isinstance(example, float) else torch.int64
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dynamo calls `torch.tensor` on it.
        example = torch.tensor(example, dtype=dtype, device="cpu")
        tensor = VariableBuilder(tx, source).wrap_unspecialized_primitive(example)
    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_method", "item", (tensor.as_proxy(),), {})
    )


def at_new_generators(journal: Journal, _original: Original, *_call: Any) -> Any:
    break_graph(journal, EagerRule.PYTHON_RANDOM, random.Random)


def leave_generator_opaque(_original: Original, _generator: random.Random) -> bool:
    """Dynamo then breaks the graph at its methods, as at those of any object written in C."""
    return False
