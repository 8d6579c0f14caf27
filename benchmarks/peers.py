"""ONNX Runtime and OpenVINO, which run a model that has been exported. Both take its weights for
constants. They need the extra `peers`."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Session = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def _onnxruntime(path: Path) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _openvino(path: Path) -> Session:
    sys.modules["openvino_telemetry"] = None  # as if it were not installed
    import openvino

    settings = {
        "EXECUTION_MODE_HINT": "ACCURACY",  # or it computes in bfloat16 where the chip can
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True).to_tuple()


SESSIONS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


class Exported:
    """A model from tensors to a tuple of tensors, which is exported at its first call."""

    def __init__(self, model: nn.Module, peer: str, dynamic_shapes: Any = None) -> None:
        self.model, self.peer, self.dynamic_shapes = model, peer, dynamic_shapes
        self.session: Session | None = None
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.session is None:
            path = Path(self.folder.name, "model.onnx")
            torch.onnx.export(
                self.model, inputs, path, dynamic_shapes=self.dynamic_shapes, verbose=False
            )
            self.session = SESSIONS[self.peer](path)
        return tuple(map(torch.from_numpy, self.session([each.numpy() for each in inputs])))
