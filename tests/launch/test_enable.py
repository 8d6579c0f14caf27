"""`firesteel.enable()`. It changes a process for good, so each test has one of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

import firesteel


def run(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_it_takes_effect_before_or_after_torch_is_imported_and_for_children():
    child = "import torch; print(torch.compile.__code__.co_filename != torch.__file__)"
    done = run(f"""
        import subprocess, sys, firesteel
        from firesteel import compile

        firesteel.enable()
        assert "torch" not in sys.modules
        import torch

        x = torch.linspace(-1, 1, 6)
        torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
        assert firesteel.report().to_dict()["kernels"] == 1
        assert "torch._inductor.compile_fx" not in sys.modules
        subprocess.run([sys.executable, "-c", {child!r}])

        def broken(module, inputs):
            raise NotImplementedError("no graphs today")

        firesteel.enable(broken, strict=True)
        for way_in in (torch.compile, compile):
            try:
                way_in(lambda x: x.cos())(x)
            except Exception as error:
                print("no graphs today" in str(error))
    """)
    assert done.stdout.split() == ["True"] * 3, done.stderr


def test_installing_and_importing_change_no_program():
    done = run("""
        import sys
        assert not any("firesteel" in name for name in [*sys.modules, *map(repr, sys.meta_path)])
        assert not any(entry.endswith("startup") for entry in sys.path)
        import firesteel, torch
        assert torch.compile.__code__.co_filename == torch.__file__
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("backend", "error"), [("no_such:backend", ValueError), (3, TypeError)])
def test_a_wrong_backend_is_refused_at_once(backend, error):
    with pytest.raises(error, match="backend"):
        firesteel.enable(backend)
    assert "_FIRESTEEL_RUN" not in os.environ


def test_with_a_torch_that_is_too_old_there_is_one_message_and_nothing_is_compiled():
    done = run("""
        import torch
        import torch._dynamo
        torch.__version__ = "2.5.1"
        import firesteel

        x, double = torch.ones(2), lambda x: x * 2
        assert torch.compile(double, backend="firesteel", mode="max-autotune")(x).equal(x * 2)
        firesteel.enable(strict=True)
        assert firesteel.compile(double) is firesteel.compile(dynamic=True)(double) is double
        assert torch.compile(double) is torch.compile(mode="default")(double) is double
        assert firesteel.report().to_dict()["graphs"] == 0
        firesteel.reset()
    """)
    assert done.returncode == 0, done.stderr
    message = "Firesteel needs torch 2.6 or newer, and this is torch 2.5.1. The program runs"
    assert done.stderr.count(message) == done.stderr.count("Firesteel") == 1
