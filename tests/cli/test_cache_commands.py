import json
import zipfile

import pytest
from click.testing import CliRunner

from firesteel.cache.store import Cache, make_key
from firesteel.cli.main import main

ENTRIES = {make_key(number=number): bytes([number]) * 1000 for number in range(3)}


def command(folder, *arguments):
    environment = {"FIRESTEEL_CACHE_DIR": str(folder)}
    words = ["cache", *map(str, arguments)]
    return CliRunner().invoke(main, words, env=environment, catch_exceptions=False)


def contents(folder):
    return {entry.key: Cache(folder).get(entry.key) for entry in Cache(folder).entries()}


@pytest.fixture
def filled(tmp_path):
    for key, data in ENTRIES.items():
        Cache(tmp_path / "filled").put(key, data)
    return tmp_path / "filled"


@pytest.fixture
def exported(filled, tmp_path):
    assert command(filled, "export", tmp_path / "team.zip").exit_code == 0
    return tmp_path / "team.zip"


def edit_manifest(path, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["firesteel-cache.json"])
    change(manifest)
    members["firesteel-cache.json"] = json.dumps(manifest)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_info_counts_entries_and_creates_nothing(filled, tmp_path):
    assert "Entries: 3\nSize:    3.0 KiB of 2.0 GiB" in command(filled, "info").output
    assert "Entries: 0" in command(tmp_path / "none", "info").output
    assert not (tmp_path / "none").exists()


def test_clear_leaves_other_files_alone(filled):
    (filled / "thesis.tex").write_text("years of work")
    assert "Removed 3 entries" in command(filled, "clear").output
    assert contents(filled) == {}
    assert (filled / "thesis.tex").read_text() == "years of work"


def test_an_export_arrives_whole(exported, tmp_path):
    assert "Imported 3 entries" in command(tmp_path / "other", "import", exported).output
    assert contents(tmp_path / "other") == ENTRIES


def test_an_export_replaces_only_an_earlier_export(filled, exported, tmp_path):
    assert command(filled, "export", exported).exit_code == 0
    (tmp_path / "train.py").write_text("print()")
    assert "is left alone" in command(filled, "export", tmp_path / "train.py").output
    assert (tmp_path / "train.py").read_text() == "print()"


def test_an_empty_cache_does_not_replace_an_export(exported, tmp_path):
    before = exported.read_bytes()
    assert "is empty" in command(tmp_path / "none", "export", exported).output
    assert exported.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["setup"].update(chip="pentium4"), "chip: the file has 'pentium4'"),
        (
            lambda m: m["setup"].update({"torch version": "2.1"}),
            "torch version: the file has '2.1'",
        ),
        (lambda m: m["setup"].update({"Firesteel version": "9"}), "Firesteel version: the file"),
        (lambda m: m.update(format=2, setup=None), "format 2, from a newer Firesteel"),
        (lambda m: m.update(entries=[]), "malformed"),
        (lambda m: m["entries"].update({"../outside": ""}), "not the name of an entry"),
        (lambda m: m["entries"].update({list(m["entries"])[-1]: "0"}), "fails its checksum"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(exported, tmp_path, change, message):
    edit_manifest(exported, change)
    result = command(tmp_path / "other", "import", exported)
    assert (result.exit_code, message in result.output) == (1, True), result.output
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_export_is_refused_or_arrives_whole(exported, tmp_path, method):
    edit_manifest(exported, lambda manifest: None, method)
    sound = exported.read_bytes()
    for at in range(0, len(sound), 5):
        exported.write_bytes(sound[:at] + bytes([sound[at] ^ 0x11]) + sound[at + 1 :])
        result = command(tmp_path / str(at), "import", exported)
        assert contents(tmp_path / str(at)) == (ENTRIES if result.exit_code == 0 else {})
