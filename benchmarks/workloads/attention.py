"""`flex_attention` with the masks and scores that it is most used for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads.setup import Results, Setup, Workload, inference_step

DOCUMENTS, SOFT_CAP = 8, 20


def _causal(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


def _functions(name: str, setup: Setup, heads: int, tokens: int) -> tuple[Any, Any]:
    """The mask, and the change to a score."""
    starts = torch.zeros(tokens, device=setup.device, dtype=torch.int64)
    document = starts.index_fill(0, setup.randint(tokens, DOCUMENTS - 1), 1).cumsum(0)
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=setup.device) / heads)
    window = min(tokens // 8, 1024)
    return {
        "causal": (_causal, None),
        "window": (lambda b, h, q, k: (q >= k) & (q - k < window), None),
        "documents": (lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None),
        "alibi": (_causal, lambda score, b, h, q, k: score + slopes[h] * (k - q)),
        "soft_cap": (_causal, lambda score, b, h, q, k: SOFT_CAP * torch.tanh(score / SOFT_CAP)),
    }[name]


def _attention(name: str, trains: bool = False) -> Callable[[Setup], Workload]:
    def workload(setup: Setup) -> Workload:
        heads, tokens, width = setup.pick(cpu=(8, 2048, 64), gpu=(16, 8192, 128))
        sees, score_mod = _functions(name, setup, heads, tokens)
        mask = create_block_mask(sees, None, None, tokens, tokens, device=setup.device)
        attend = setup.compile(lambda q, k, v: flex_attention(q, k, v, score_mod, mask))
        *inputs, upstream = (setup.randn(1, heads, tokens, width) for _ in range(4))

        def forward_and_backward() -> Results:
            output = attend(*(each.requires_grad_() for each in inputs))
            gradients = torch.autograd.grad(output, inputs, upstream)
            return {"output": [output.detach()], "gradients": list(gradients)}

        step = forward_and_backward if trains else inference_step(attend, *inputs)
        return Workload(step, f"{heads} heads of {width}, {tokens} tokens")

    return workload


flex_causal, flex_causal_training = _attention("causal"), _attention("causal", trains=True)
flex_window, flex_window_training = _attention("window"), _attention("window", trains=True)
flex_alibi, flex_alibi_training = _attention("alibi"), _attention("alibi", trains=True)
flex_documents = _attention("documents")
flex_documents_training = _attention("documents", trains=True)
flex_soft_cap = _attention("soft_cap")
flex_soft_cap_training = _attention("soft_cap", trains=True)
