"""Gets the machine code for kernels: from the cache, or else from the build workers."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from firesteel.runtime.cores import usable_cores
from firesteel.runtime.worker_main import Outcome, Request
from firesteel.runtime.workers import Pool

_MOST_WORKERS = 12  # beyond this, starting them costs more than they save
# A failure that seemed to be the kernel's may have been a broken installation, since mended.
_FAILURES_LAST_SECONDS = 24 * 3600
_CODE, _FAILURE = b"code", b"failure"


class KeyValueStore(Protocol):
    """What keeps bytes between starts."""

    def key(self, **parts: object) -> str: ...
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Job:
    """`builder` names, as "module:function", a `function(source, target) -> bytes`.

    `target` is hashable plain data, or a dataclass of it. `toolchain` only goes into the cache key.
    """

    builder: str
    source: str
    target: Any
    toolchain: str


@dataclass(frozen=True)
class Built:
    code: bytes | None
    error: str | None
    cached: bool


def _pool_size() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's processes all compile at once
    share = usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1)
    return max(1, min(share, _MOST_WORKERS))


# Cores belong to the process, so all of its compiles share one pool.
_pool = Pool(_pool_size())


def warm_up(builder: str) -> None:
    """Start the workers without waiting, so that their imports overlap the caller's work."""
    _pool.warm_up(builder)


def build_all(jobs: Sequence[Job], cache: KeyValueStore) -> list[Built]:
    """One result for each job, in order. A job that fails does not disturb the others."""
    return start_all(jobs, cache)()


def start_all(jobs: Sequence[Job], cache: KeyValueStore) -> Callable[[], list[Built]]:
    """The workers build while the caller goes on. Gives a function that waits for the results."""
    keys = {job: cache.key(job=job) for job in dict.fromkeys(jobs)}  # Kernels share their helpers.
    distinct = {key: job for job, key in keys.items()}
    results = {key: built for key in distinct if (built := _recall(cache, key))}
    missing = {key: job for key, job in distinct.items() if key not in results}
    # The longest go first, so that no worker is left alone with a long one at the end.
    order = sorted(missing.items(), key=lambda item: len(item[1].source), reverse=True)
    requests = {key: Request(job.builder, job.source, job.target) for key, job in order}

    def wait(_started: object) -> list[Built]:
        # An earlier graph may have had some of the same kernels, and has taken those over.
        results.update({key: built for key in requests if (built := _recall(cache, key))})
        rest = {key: request for key, request in requests.items() if key not in results}
        for key, outcome in zip(rest, _pool.run(rest), strict=True):
            _remember(cache, key, outcome)
            results[key] = Built(outcome.code, outcome.error, cached=False)
        return [results[keys[job]] for job in jobs]

    return partial(wait, _pool.start(requests))


def _recall(cache: KeyValueStore, key: str) -> Built | None:
    kind, _, content = (cache.get(key) or b"").partition(b" ")
    if kind == _CODE:
        return Built(content, None, cached=True)
    if kind == _FAILURE:
        when, _, error = content.partition(b" ")
        if abs(time.time() - int(when)) < _FAILURES_LAST_SECONDS:
            return Built(None, error.decode(), cached=True)
    return None


def _remember(cache: KeyValueStore, key: str, outcome: Outcome) -> None:
    if outcome.code is not None:
        cache.put(key, b"%b %b" % (_CODE, outcome.code))
    elif outcome.error and outcome.repeatable:
        error = outcome.error.encode(errors="replace")
        cache.put(key, b"%b %d %b" % (_FAILURE, int(time.time()), error))
