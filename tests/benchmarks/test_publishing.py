import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks.chart import render_chart
from benchmarks.publish import main
from benchmarks.results import Figures, Results, Row
from benchmarks.table import render_tables


def row(group, ours, theirs, failure=None):
    figures = {
        "inductor": Figures(step_seconds=theirs, cold_seconds=10, peak_bytes=100),
        "firesteel": Figures(step_seconds=ours, cold_seconds=2, peak_bytes=110, failure=failure),
    }
    return Row(group, figures=figures)


@pytest.fixture
def results():
    rows = {
        "fast": row("inference", 1, 8),
        "slow": row("block", 2, 1),
        "wrong": row("block", 1, 100, failure="first call: output off eager's by 1.0e+00"),
        "call": row("host", 20e-6, 40e-6),
    }
    return Results("cpu", {"processor": "A <chip>", "threads": 2, "torch": "2", "jobs": 1}, rows)


def test_means_leave_out_wrong_results_and_the_host_cost(results):
    lines = render_tables(results).splitlines()
    assert "| Steady step, speed-up | 2.00x | 0.50x (slow) | 2 |" in lines
    assert "| Peak memory, share | 1.10x | 1.10x (fast) | 2 |" in lines
    assert "| wrong | 100.0 s | failed |  |" in lines
    assert "| wrong | firesteel | first call: output off eager's by 1.0e+00 |" in lines
    assert "| 40 µs | 20 µs | 0.50x |" in lines


def test_a_gpus_peer_is_inductors_faster_mode_with_that_modes_memory():
    def figures(default, graphs):
        return {
            "inductor": Figures(step_seconds=default, peak_bytes=100),
            "inductor-best": Figures(step_seconds=graphs, peak_bytes=200),
            "firesteel": Figures(step_seconds=1, busy_seconds=0.8, peak_bytes=100),
        }

    rows = {"a": Row("decoding", figures=figures(9, 4)), "b": Row("block", figures=figures(1, 3))}
    lines = render_tables(Results("cuda", {}, rows)).splitlines()
    assert "| Steady step, speed-up | 2.00x | 1.00x (b) | 2 |" in lines
    assert "| Steady step, whole models only | 4.00x | 4.00x (a) | 1 |" in lines
    assert "| Peak memory, share | 0.71x | 1.00x (b) | 2 |" in lines
    assert "| a | 800 ms, 1.25x |" in lines


def test_a_cpus_peer_is_also_the_faster_exporter():
    def steps(**seconds):
        return {name: Figures(step_seconds=each) for name, each in seconds.items()}

    limits = {"peak_flops": 4e9, "read_bandwidth": 2e9}
    rows = {
        "a": Row("inference", figures=steps(onnxruntime=8, openvino=9, firesteel=1), flops=2e9),
        "b": Row("decoding", figures=steps(onnxruntime=5, openvino=2, firesteel=4), flops=1),
    }
    for each, weights in zip(rows.values(), (1, 2e9), strict=True):
        vars(each).update(limits, weight_bytes=weights)
    lines = render_tables(Results("cpu", {}, rows)).splitlines()
    assert "| b | 5.0 s | 2.0 s | 4.0 s | 0.50x |" in lines
    assert "| **Geometric mean** |  |  |  | 2.00x |" in lines
    assert "| a | 4 GFLOP/s | 6% | 6% | 50% |" in lines
    assert "| b | 2.0 GB/s | 20% | 50% | 25% |" in lines


def test_a_rivals_mismatch_is_listed_and_its_figures_count(results):
    results.rows["slow"].figures["inductor"].mismatch = "gradients off eager's by 1.1e-02"
    lines = render_tables(results).splitlines()
    assert "| Steady step, speed-up | 2.00x | 0.50x (slow) | 2 |" in lines
    assert "| slow | inductor | gradients off eager's by 1.1e-02 |" in lines


def test_depth_parts_our_time_from_pytorchs(results):
    report = {"seconds": {"capture": 3.0, "autograd": 2.0, "lower": 0.5, "build": 1.0}}
    results.rows["deep"] = Row("depth", figures={"firesteel": Figures(7.0, 2.0, report=report)})
    assert "| deep | 7.0 s | 5.0 s | 1.5 s | 2.0 s |" in render_tables(results)


def test_the_chart_is_svg_with_a_label_for_each_bar(results):
    texts = [node.text for node in ElementTree.fromstring(render_chart(results))]
    assert [text for text in texts if text and text.endswith("x")] == [
        *("8.00x", "0.50x", "2.00x"),
        *("5.00x", "5.00x", "5.00x"),
    ]


def test_later_results_replace_earlier_rows(results, tmp_path):
    results.save(tmp_path / "a.json")
    Results("cpu", results.machine, {"slow": row("block", 1, 2)}).save(tmp_path / "b.json")
    files = [str(tmp_path / "a.json"), str(tmp_path / "b.json")]
    assert CliRunner().invoke(main, [*files, "--output", str(tmp_path)]).exit_code == 0
    merged = Results.load(tmp_path / "cpu.json")
    assert merged.rows == {**results.rows, "slow": row("block", 1, 2)}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "new.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="99, is newer"):
        Results.load(tmp_path / "new.json")
