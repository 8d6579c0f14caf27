import pytest
import torch

from firesteel.minify.case import BackendSpec
from firesteel.minify.transcribe import transcribe


@pytest.fixture
def capture():
    """Gives the case that a call makes, and its inputs' real values."""

    def capture(function, *inputs, **arguments):
        captured = []

        def backend(module, _examples):
            def run(*inputs):
                captured.append(transcribe(module, inputs, BackendSpec("eager")))
                return module(*inputs)

            return run

        torch.compiler.reset()
        torch.compile(function, backend=backend, fullgraph=True, **arguments)(*inputs)
        return captured[0]

    yield capture
    torch.compiler.reset()
