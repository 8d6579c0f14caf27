"""The disk cache: checksummed files that many processes share without locks.

Nothing here may end a job. A damaged entry is a miss, and a disk that refuses is one warning.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from firesteel.version import __version__

FORMAT = 1
KEY = re.compile(r"[0-9a-f]{32}")
DEFAULT_LIMIT = 2 << 30

_CHECKSUM_BYTES = 32
_UNFINISHED = ".tmp"
_ABANDONED_AFTER_SECONDS = 3600
_FILL_AFTER_EVICTION = 0.8
_SWEEPS_PER_FILL = 64

_warned_about: set[Path] = set()


def make_key(**parts: object) -> str:
    """A key for named parts of plain data. Firesteel's version is always one of them."""
    text = _canonical({"firesteel": __version__, **parts})
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """Stands for Firesteel's own code, which a checkout or a patch changes under one version."""
    package = Path(__file__).parents[1]
    texts = {
        path.relative_to(package).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in package.rglob("*.py")
    }
    return make_key(texts=texts)


def _canonical(part: object) -> str:
    """Text that is the same in every process for equal data, and differs for other data."""
    if part is None or isinstance(part, str | bytes | int | float | Enum):
        return repr(part)
    if isinstance(part, tuple | list):
        return f"[{','.join(map(_canonical, part))}]"
    if isinstance(part, set | frozenset):
        return f"{{{','.join(sorted(map(_canonical, part)))}}}"
    if isinstance(part, dict):
        return f"dict({','.join(sorted(map(_canonical, part.items())))})"
    if dataclasses.is_dataclass(part):
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        return type(part).__qualname__ + _canonical(fields)
    raise TypeError(f"a cache key is made of plain data, and {type(part).__name__} is not")


@dataclass(frozen=True)
class StoredFile:
    path: Path
    size: int
    last_used: float

    @property
    def key(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int = DEFAULT_LIMIT

    @property
    def _store(self) -> Path:
        # The user's folder may hold other things, and may be shared with other formats.
        return Path(self.folder) / f"entries-{FORMAT}"

    def _path(self, key: str) -> Path:
        if not KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a cache key: make one with make_key()")
        return self._store / key[:2] / key

    def key(self, **parts: object) -> str:
        return make_key(source=source_digest(), **parts)

    def get(self, key: str) -> bytes | None:
        data = self.peek(key)
        if data is not None:
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(self._path(key))
        return data

    def peek(self, key: str) -> bytes | None:
        """Like `get`, but the entry does not count as used."""
        try:
            with open(self._path(key), "rb") as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    self._warn("its entries belong to another user, and a cache is code")
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        try:
            self.write(key, data)
        except OSError as error:
            self._warn(error.strerror or str(error))

    def remove(self, key: str) -> None:
        _remove(self._path(key))

    def write(self, key: str, data: bytes) -> None:
        """Like `put`, but a disk that refuses raises OSError."""
        path = self._path(key)
        for folder in (Path(self.folder), self._store, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = path.with_name(os.urandom(8).hex() + _UNFINISHED)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        descriptor = os.open(unfinished, flags, 0o600)
        try:
            # No fsync: what a power cut leaves half written fails its checksum.
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(unfinished, path)
        except (FileNotFoundError, PermissionError):
            pass  # the cache is being cleared, or Windows has the same entry open elsewhere
        finally:
            _remove(unfinished)
        if self._is_time_to_sweep(key, len(data)):
            self.evict()

    def _is_time_to_sweep(self, key: str, size: int) -> bool:
        """A sweep lists every file, so it is rare. The key is the dice, and no count is shared."""
        chance = (size + _CHECKSUM_BYTES) * _SWEEPS_PER_FILL / self.limit
        return int(key[-8:], 16) < chance * 16**8

    def entries(self) -> list[StoredFile]:
        return [entry for entry in self._files() if KEY.fullmatch(entry.key)]

    def evict(self) -> None:
        """Make room by removing what was used longest ago, and what killed writers left."""
        kept = 0
        for entry in sorted(self._files(), key=lambda entry: entry.last_used, reverse=True):
            if entry.path.suffix == _UNFINISHED:
                surplus = time.time() - entry.last_used > _ABANDONED_AFTER_SECONDS
            else:
                kept += entry.size
                surplus = kept > self.limit * _FILL_AFTER_EVICTION
            if surplus:
                _remove(entry.path)

    def clear(self) -> None:
        for entry in self._files():
            entry.path.unlink(missing_ok=True)

    def _files(self) -> Iterator[StoredFile]:
        for path in self._store.glob("??/*"):
            with contextlib.suppress(OSError):  # another process has just removed it
                status = path.stat()
                yield StoredFile(path, status.st_size, status.st_mtime)

    def _warn(self, cause: str) -> None:
        if self.folder in _warned_about:
            return
        _warned_about.add(self.folder)
        with contextlib.suppress(RuntimeWarning):  # under `-W error`
            warnings.warn(
                f"Firesteel cannot use its cache in {self.folder}: {cause}. The next start will "
                "compile again. Set FIRESTEEL_CACHE_DIR to a folder of your own with free space.",
                RuntimeWarning,
                stacklevel=2,
            )


def _checksum(key: str, data: bytes) -> bytes:
    """It covers the key, so that a file under the wrong name is a miss as well."""
    return hashlib.sha256(key.encode() + data).digest()


def _is_trusted(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid in (os.geteuid(), 0)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
