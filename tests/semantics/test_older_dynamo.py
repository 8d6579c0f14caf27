"""What older releases of torch get wrong. Newer ones must get it right by themselves."""

from collections import OrderedDict

import torch
import transformers

from tests.programs import compare, matches_eager


@matches_eager(needs=["raise_for_missing_name"])
def test_a_library_can_try_a_name_that_torch_lacks(compile):
    def portable(x):
        try:
            return torch.compiler.not_yet_invented(x)
        except AttributeError:
            return x.sin()

    return compile(portable)(torch.randn(3))


def test_a_models_output_that_is_made_between_graphs_keeps_its_fields():
    def forward(x):
        for _ in range(2):  # With a break in a loop, this frame runs as Python.
            x = doubled(x)
            torch._dynamo.graph_break()
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=x)

    def doubled(x):
        return x * 2

    compare(lambda compile: OrderedDict(compile(forward)(torch.randn(3)).items()))
