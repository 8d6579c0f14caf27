"""Saving the graph of a fault while the job goes on, for `firesteel minify` to shrink later."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel.capture.blocks.calls import inline_blocks
from firesteel.capture.nodes import example_of, placeholders_of
from firesteel.contain.faults import Fault, Reporter
from firesteel.contain.verify import WrongResult
from firesteel.minify import saved
from firesteel.minify.backends import backend_named
from firesteel.minify.case import Case
from firesteel.minify.saved import Saved
from firesteel.minify.symptom import WRONG_RESULT, Symptom, symptom_of
from firesteel.minify.transcribe import transcribe

_MOST_BYTES = 256 << 20


def keep_failure(reporter: Reporter, fault: Fault) -> bool:
    """Whether the failure could be saved. Nothing that goes wrong here may reach the job."""
    if fault.graph is None:
        return False
    error, settings, captured = fault.error, reporter.settings, reporter.captured
    is_wrong = isinstance(error, WrongResult)
    arguments = () if settings.mode == "default" else (f"mode={settings.mode!r}",)

    def written(graph: GraphModule, inputs: Sequence[Any]) -> tuple[Case, dict[str, torch.Tensor]]:
        inline_blocks(graph)
        case, values = transcribe(graph, inputs, backend_named(reporter.backend))
        return replace(case, arguments=arguments, compare=is_wrong), values

    try:
        case, values = written(fault.graph, fault.inputs)
        failure = Saved(case, Symptom(WRONG_RESULT, str(error)) if is_wrong else symptom_of(error))
        if captured is not None:
            examples = [example_of(node) for node in placeholders_of(captured.module.graph)]
            with captured.modes.entered():
                failure = replace(failure, captured=written(captured.module, examples)[0])
        # An exception seldom depends on values, and these are the user's weights and data.
        if not is_wrong or sum(value.nbytes for value in values.values()) > _MOST_BYTES:
            values = {}
        folder = settings.cache / saved.FOLDER
        save_with_values(failure, values, folder)
        saved.remove_old(folder)
    except Exception:
        return False
    return True


def save_with_values(failure: Saved, values: dict[str, torch.Tensor], folder: Path) -> Path:
    def write_values(path: Path) -> None:
        # A view would bring the whole of its storage along.
        torch.save(
            {name: value.detach().to("cpu", copy=True) for name, value in values.items()}, path
        )

    case = failure.case.with_tensors(values, stored=True)
    return saved.save(replace(failure, case=case), folder, write_values)
