import errno
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass

import pytest

from firesteel.cache.store import Cache, make_key

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
KEY = make_key(name="example")
PRELUDE = "import os, sys; from firesteel.cache.store import *; cache = Cache(Path(sys.argv[1]))\n"


def start(program, folder, **options):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + program, str(folder)]
    return subprocess.Popen(command, text=True, **options)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@dataclass
class Part:
    value: object


def test_keys_tell_all_parts_apart():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        None,
        [1],
        {1},
        {1: 1},
        Part(1),
        ["a,b"],
        ["a", "b"],
        0.0,
        -0.0,
    ]
    assert len({make_key(part=value) for value in values} | {make_key(other=1)}) == len(values) + 1


def test_a_key_is_the_same_in_every_process(tmp_path):
    program = "print(make_key(b=1, features=frozenset('abcdefgh')))"
    child = start(program, tmp_path, stdout=subprocess.PIPE)
    assert child.communicate()[0].strip() == make_key(features=frozenset("hgfedcba"), b=1)


def test_what_has_no_stable_text_makes_no_key(tmp_path):
    with pytest.raises(TypeError, match="object is not"):
        make_key(part=object())
    with pytest.raises(ValueError, match="not a cache key"):
        Cache(tmp_path).get("../elsewhere")


@posix_only
def test_entries_are_private_and_have_short_names(tmp_path):
    Cache(tmp_path / "cache").put(KEY, b"code")
    assert Cache(tmp_path / "cache").get(KEY) == b"code"
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert len(str(files(tmp_path)[0].relative_to(tmp_path / "cache"))) < 50


@posix_only
def test_another_users_entry_is_not_loaded(tmp_path, monkeypatch):
    Cache(tmp_path).put(KEY, b"code")
    if os.geteuid() == 0:
        os.chown(files(tmp_path)[0], 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert Cache(tmp_path).get(KEY) is None


def test_any_flipped_or_missing_byte_is_a_miss_that_the_next_write_mends(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEY, b"machine code")
    (path,) = files(tmp_path)
    sound = path.read_bytes()
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.get(KEY) is None
    cache.put(KEY, b"machine code")
    assert cache.get(KEY) == b"machine code"


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache, other = Cache(tmp_path), KEY[:2] + "0" * 30
    cache.put(KEY, b"code")
    (path,) = files(tmp_path)
    path.rename(path.with_name(other))
    assert cache.get(other) is None


def test_the_limit_holds_and_what_is_used_stays(tmp_path):
    cache = Cache(tmp_path, limit=20_000)
    cache.put(KEY, b"in use")
    for number in range(100):
        for entry in cache.entries():  # file times are coarse, so age everything by hand
            os.utime(entry.path, (0, entry.last_used - 10))
        assert cache.get(KEY) == b"in use"
        cache.put(make_key(number=number), bytes(1000))
        assert sum(path.stat().st_size for path in files(tmp_path)) <= cache.limit
    assert cache.get(make_key(number=99)) == bytes(1000)
    assert cache.get(make_key(number=0)) is None


def test_small_entries_are_evicted_too(tmp_path):
    cache = Cache(tmp_path, limit=20_000)
    for number in range(1000):
        cache.put(make_key(number=number), b"small")
    assert 10_000 < sum(entry.size for entry in cache.entries()) <= cache.limit


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_disk_that_refuses_is_one_warning_and_still_serves(tmp_path, monkeypatch, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    cache = Cache(tmp_path)
    cache.put(KEY, b"code")
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "utime", refuse)
        for number in range(3):
            Cache(tmp_path).put(make_key(number=number), b"more")
        assert cache.get(KEY) == b"code"
    assert [os.strerror(code) in str(warning.message) for warning in caught] == [True]


@posix_only
def test_a_disk_that_fills_in_mid_write_keeps_the_old_entry(tmp_path):
    Cache(tmp_path).put(KEY, b"old")
    program = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.put({KEY!r}, bytes(100_000))
"""
    assert start(program, tmp_path).wait() == 0
    assert (Cache(tmp_path).get(KEY), len(files(tmp_path))) == (b"old", 1)


def test_a_file_in_the_folders_place_is_a_warning(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(RuntimeWarning, match="FIRESTEEL_CACHE_DIR"):
        Cache(tmp_path / "file").put(KEY, b"code")
    assert Cache(tmp_path / "file").get(KEY) is None


@posix_only
def test_a_kill_in_mid_write_keeps_the_old_entry_and_its_litter_is_swept(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEY, b"old")
    program = f"""
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.put({KEY!r}, bytes(100_000))
"""
    assert start(program, tmp_path).wait() < 0
    assert cache.get(KEY) == b"old"
    (litter,) = tmp_path.rglob("*.tmp")
    cache.evict()
    assert litter.stat().st_size == 1000  # its writer might still be alive
    os.utime(litter, (0, time.time() - 86400))
    cache.evict()
    assert [path.name for path in files(tmp_path)] == [KEY]


def test_eight_racing_processes_see_whole_entries_or_none(tmp_path):
    program = """
cache, hits = Cache(cache.folder, limit=300_000), 0
print(flush=True)
input()
for turn in range(150):
    number = turn % 20
    key = make_key(number=number)
    cache.put(key, bytes([number, os.getpid() % 256]) * 10_000)
    if data := cache.get(key):
        assert data == bytes([number, data[1]]) * 10_000
        hits += 1
assert hits
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    racers = [start(program, tmp_path / "new", **pipes) for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [(racer.communicate()[1], racer.returncode) for racer in racers] == [("", 0)] * 8
    assert not list(tmp_path.rglob("*.tmp"))
