"""Running a case's script inside a trial process, and telling how it ended."""

import faulthandler
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from firesteel.capture.modes import Modes
from firesteel.contain.verify import Verifier, WrongResult
from firesteel.minify.case import Case, TensorSpec
from firesteel.minify.saved import values_path
from firesteel.minify.script import render_definitions
from firesteel.minify.symptom import WRONG_RESULT, Symptom, Unfit, symptom_of


def serve(pipe: Connection, folder: Path) -> None:
    """Answer the requests of `Trials` until it hangs up."""
    os.environ["FIRESTEEL_CACHE_DIR"] = str(folder / "cache")
    with (folder / "output").open("w") as output, (folder / "stack").open("w") as stack:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        faulthandler.enable(stack)
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        originals = None
        while True:
            try:
                case, script, origin, seconds = pipe.recv()
            except EOFError:
                return
            if origin is not None and case.stored:
                if originals is None or originals.origin != origin:
                    originals = _Originals(origin)
                if unfit := originals.write_for(case, script):
                    pipe.send(unfit)
                    continue
            faulthandler.dump_traceback_later(seconds, exit=True, file=stack)
            outcome = _run(case, script)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(outcome)


def _run(case: Case, script: Path) -> Symptom | Unfit | None:
    torch.compiler.reset()
    names: dict[str, Any] = {"__name__": "__main__", "__file__": str(script)}
    modes = Modes.current()
    try:
        exec(compile(script.read_text(encoding="utf-8"), script, "exec"), names)
    except Exception as error:
        if "actual" in names:
            return _judge(case, names)
        if "compiled" not in names or _is_about_capture(error):
            return Unfit(symptom_of(error).text)
        return symptom_of(error)
    finally:
        modes.restore()  # A case may have lost the step that switches a mode back.
    return None


def _is_about_capture(error: Exception) -> bool:
    """The graph was captured once, so Dynamo's complaint is about our script and not about it."""
    if getattr(error, "stage", None) == "capture":
        return True
    is_dynamos = type(error).__module__.startswith("torch._dynamo")
    return is_dynamos and not hasattr(error, "inner_exception")


def _judge(case: Case, names: dict[str, Any]) -> Symptom | None:
    """The script's own check is plain, and takes honest rounding for a mistake."""
    inputs = names["make_inputs"]()
    with ExitStack() as stack:
        for context in case.contexts:
            stack.enter_context(eval(context, names))
        try:
            Verifier(names["function"], inputs).check(names["compiled"])
        except WrongResult as error:
            return Symptom(WRONG_RESULT, str(error))
        except Exception as error:
            return symptom_of(error)
    return None


class _Originals:
    """What each tensor held when the whole graph ran eagerly."""

    def __init__(self, origin: tuple[Case, Path]) -> None:
        self.origin = origin
        self._case, self._path = origin
        self._values: dict[str, torch.Tensor] = {}

    def write_for(self, case: Case, script: Path) -> Unfit | None:
        try:
            if not self._values and self._case.stored:
                self._values = torch.load(values_path(self._path), weights_only=True)
            if not self._values.keys() >= set(case.stored):
                self._evaluate(script)
            self._write(case, script)
        except Exception as error:
            return Unfit(symptom_of(error).text)
        return None

    def _write(self, case: Case, script: Path) -> None:
        specs = case.tensors
        values = {name: _laid_out(self._values[name], specs[name]) for name in case.stored}
        torch.save(values, values_path(script))

    def _evaluate(self, script: Path) -> None:
        case = self._case
        self._write(case, script)
        names: dict[str, Any] = {"__file__": str(script)}
        exec(render_definitions(replace(case, settings=())), names)
        names.update({name: getattr(spec, "value", None) for name, spec in case.inputs})
        names.update(zip(case.tensors, names["make_inputs"](), strict=False))
        self._remember(names, *case.tensors)
        with ExitStack() as stack:
            stack.callback(Modes.current().restore)
            for context in case.contexts:
                stack.enter_context(eval(context, names))
            for step in case.steps:
                exec(step.statement, names)
                self._remember(names, step.name)

    def _remember(self, names: dict[str, Any], *chosen: str) -> None:
        for name in chosen:
            if torch.is_tensor(names.get(name)):
                self._values[name] = names[name].detach().to("cpu", copy=True)


def _laid_out(value: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """A corner of the value, in the form from which the script makes its input."""
    distinct = [
        min(n, 1) if step == 0 else n for n, step in zip(spec.shape, spec.strides, strict=True)
    ]
    corner = value[tuple(map(slice, distinct))]
    storage = torch.zeros(spec.storage_length, dtype=value.dtype)
    storage.as_strided(distinct, spec.strides, spec.offset).copy_(corner)
    return storage.view(spec.shape) if spec.is_contiguous else storage
