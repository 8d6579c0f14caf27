import sys
from pathlib import Path

import pytest

from firesteel.settings import cache_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's folders")


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in ("FIRESTEEL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)


def test_each_variable_overrides_the_ones_before(monkeypatch):
    for name, value, folder in [
        ("HOME", "/home/ada", "/home/ada/.cache/firesteel"),
        ("XDG_CACHE_HOME", "/scratch", "/scratch/firesteel"),
        ("FIRESTEEL_CACHE_DIR", "here", "here"),
    ]:
        monkeypatch.setenv(name, value)
        assert cache_folder() == Path(folder)


def test_a_containers_user_without_a_home_still_gets_a_folder(monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache_folder().parts[-2:] == (".cache", "firesteel")
