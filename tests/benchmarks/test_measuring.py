import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import firesteel
from benchmarks.__main__ import main
from benchmarks.check import differences, tolerances
from benchmarks.process import SubjectError, SubjectProcess
from benchmarks.products import profile
from benchmarks.runner import Plan, batches_of
from benchmarks.subject import Subject


@pytest.mark.slow
def test_a_run_takes_only_the_chosen_measurements(tmp_path):
    options = ["--only", "rotary", "--compilers", "firesteel", "--measure", "cold,steady"]
    outcome = CliRunner().invoke(main, [*options, "--rounds", "1", "--output", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    row = json.loads((tmp_path / "cpu.json").read_text())["rows"]["rotary"]
    ours = row["figures"]["firesteel"]
    assert ours["difference"] < 1e-6
    assert ours["report"]["graphs"] == 1
    assert ours["turns"] == [ours["step_seconds"]]
    assert ours["cold_seconds"] and row["copy_seconds"]
    assert ours["warm_seconds"] is ours["peak_bytes"] is None
    assert "| rotary |" in (tmp_path / "cpu.md").read_text(encoding="utf-8")


def test_each_product_is_timed_with_its_work():
    x, weight = torch.ones(64, 300), torch.ones(200, 300)
    compiled = firesteel.compile(lambda: F.linear(x, weight).softmax(0), strict=True)
    found = profile(compiled, steps=2)
    is_generated = not firesteel.report().to_dict()["library_calls"]
    assert all(count == 1 and seconds > 0 for count, seconds in found.values())
    assert sum(kernel.flops for kernel in found) == (2 * 64 * 200 * 300 if is_generated else 0)


def test_workloads_compile_side_by_side_as_far_as_jobs_and_memory_go():
    names = ["llama_8b_decoding", "sdxl", "bert_training", "rotary"]
    plan = Plan("cuda", names, ["inductor", "firesteel"], ["steady"], jobs=16, gibibytes=45)
    assert list(batches_of(plan)) == [names[:2], names[2:]]
    assert list(batches_of(replace(plan, jobs=2))) == [[name] for name in names]


def test_a_first_call_that_outlasts_its_patience_is_a_failure():
    process = SubjectProcess("one_kernel", "eager", "cpu", {})
    with pytest.raises(SubjectError, match="not done in 0 s"):
        process.ask("first_call", patience=0.01)
    process.close()


def test_an_unknown_workload_is_refused_by_name():
    outcome = CliRunner().invoke(main, ["--only", "bert,gpt9"])
    assert outcome.exit_code == 2
    assert "'gpt9' is not one of" in outcome.output


def test_peak_memory_counts_what_a_step_holds_at_once():
    small = Subject("one_kernel", "eager", "cpu")
    before = small.peak_bytes()
    # The input, its sum with the bias, and the output.
    tensor_bytes = 1024 * 3072 * 4
    grown = Subject("bias_gelu", "eager", "cpu").peak_bytes() - before
    assert grown == pytest.approx(3 * tensor_bytes, rel=0.01)


def test_a_process_that_has_gone_is_a_failure_and_not_a_hang():
    process = SubjectProcess("one_kernel", "eager", "cpu", {})
    process.close()
    with pytest.raises(SubjectError, match="ended with status 0"):
        process.ask("first_call")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([3.0, 4.0], 0), ([3.0, 4.5], 0.1), ([3.0, math.nan], math.inf), ([3.0], math.inf)],
)
def test_differences_are_relative_and_never_nan(actual, expected):
    found = differences({"output": np.array(actual)}, {"output": np.array([3.0, 4.0])})
    assert found == {"output": pytest.approx(expected)}


def test_sixteen_bit_results_are_judged_by_eagers_own_rounding():
    eager, precise = {"output": np.array([1.02])}, {"output": np.array([1.0])}
    assert tolerances(eager, precise) == {"output": pytest.approx(0.06)}
    assert tolerances(eager, None) == {"output": 1e-4}
