"""What the user can set, read once and passed down."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_dir


def cache_folder() -> Path:
    try:
        chosen = _variable("FIRESTEEL_CACHE_DIR")
        return Path(chosen or user_cache_dir("firesteel", appauthor=False, opinion=False))
    except RuntimeError:  # A container's user may have no home, and that must not end the job.
        return Path(".cache", "firesteel")


def _variable(name: str) -> str | None:
    return os.environ.get(name) or None


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    verify: bool = False
    mode: str = "default"
    cache: Path = field(default_factory=cache_folder)
    dump: str | None = field(default_factory=lambda: _variable("FIRESTEEL_DUMP"))
    cuda_arch: str | None = field(default_factory=lambda: _variable("FIRESTEEL_CUDA_ARCH"))
