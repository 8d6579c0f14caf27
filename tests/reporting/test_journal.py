import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from firesteel.reporting.journal import Journal
from firesteel.reporting.records import GraphBreak, GraphRecord, Time
from firesteel.reporting.spool import collect, spool
from firesteel.reporting.summary import Report


def filled(entries, *sinks):
    journal = Journal()
    journal.sinks += sinks
    for entry in entries:
        journal.record(entry)
    return journal


def test_kernels_sources_reach_the_sinks_and_are_not_kept(entries, records):
    seen = []
    kept = filled(entries, lambda _key, record: seen.append(record)).snapshot()
    assert seen == entries
    assert "define" not in repr(kept.graphs) and "sin(h[i])" not in repr(kept.graphs)
    assert repr(Report(kept)) == repr(Report(records))


def test_a_report_outlives_the_clearing_of_its_journal(entries):
    journal = filled(entries)
    report = Report(journal.snapshot())
    journal.clear()
    assert report.to_dict()["kernels"] == 3
    assert str(Report(journal.snapshot())) == "Firesteel has compiled nothing yet."


def test_of_one_key_the_first_event_stays_and_the_latest_graph():
    journal = Journal()
    news = [journal.record(GraphBreak("a.py", 1, reason), key=1) for reason in "ab"]
    for hits in (1, 2):
        journal.record(GraphRecord("inference", (), (), hits, {}), key=1)
    records = journal.snapshot()
    assert news == [True, False] and records.graph_breaks == [GraphBreak("a.py", 1, "a")]
    assert [graph.cache_hits for graph in records.graphs] == [2]


def test_many_threads_lose_nothing_and_only_one_hears_that_it_is_first():
    journal = Journal()

    def write(_thread):
        for _ in range(500):
            journal.record(Time("capture", 1.0), key="capture")
        return sum(journal.record(GraphBreak("a.py", n, ""), key=n) for n in range(500))

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(write, range(8))) == 500
    assert journal.snapshot().seconds == {"capture": 4000}


def test_a_stage_is_timed_less_the_stages_inside_it_but_not_those_of_other_threads(monkeypatch):
    journal, clock = Journal(), iter([0, 1, 3, 10])
    monkeypatch.setattr("firesteel.reporting.journal.perf_counter", clock.__next__)
    with journal.timed("capture"):
        with journal.timed("autograd"):
            journal.record(GraphRecord("inference", (), (), 0, {"building": 0.5}))
        other = threading.Thread(target=journal.record, args=[Time("backend", 4)])
        other.start()
        other.join()
    seconds = {"capture": 8, "autograd": 1.5, "building": 0.5, "backend": 4}
    assert journal.snapshot().seconds == seconds


def test_spooled_records_outlast_a_reset_and_a_cut_off_end(entries, records, tmp_path):
    folder = tmp_path / "spool"
    folder.mkdir()
    journal = filled([], functools.partial(spool, folder))
    journal.record(GraphRecord("inference", (), (), 0, {}), key="compiled again")
    journal.record(entries[0], key="compiled again")
    journal.clear()
    for entry in [*entries[1:], entries[0]]:
        journal.record(entry)
    [file] = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert vars(collect(folder)) == vars(records)
