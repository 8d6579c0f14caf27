"""A cache as one file, so that a team can build once and ship the result."""

import contextlib
import hashlib
import json
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from firesteel.cache.store import KEY, Cache, source_digest
from firesteel.settings import Settings
from firesteel.version import __version__

FORMAT = 1
_MANIFEST = "firesteel-cache.json"


class ArchiveError(Exception):
    """The file was not exported or imported. The message says why."""


def export_cache(cache: Cache, path: Path, setup: Mapping[str, str]) -> int:
    """Write the sound entries to `path` and count them. `setup` names what they were built for."""
    if path.exists() and not _is_archive(path):
        raise ArchiveError(f"{path} exists and is not an exported cache, so it is left alone")
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    checksums = {}
    try:
        with zipfile.ZipFile(unfinished, "x", zipfile.ZIP_DEFLATED) as archive:
            for entry in cache.entries():
                if (data := cache.peek(entry.key)) is not None:
                    archive.writestr(entry.key, data)
                    checksums[entry.key] = hashlib.sha256(data).hexdigest()
            manifest = {"format": FORMAT, "setup": dict(setup), "entries": checksums}
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        if not checksums:
            raise ArchiveError(f"the cache in {cache.folder} is empty: run your program first")
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
    return len(checksums)


def import_cache(cache: Cache, path: Path, setup: Mapping[str, str]) -> int:
    """Add the entries of `path` and count them. A file that is refused changes nothing."""
    if not _is_archive(path):
        raise ArchiveError(f"{path} is not an exported Firesteel cache, or is damaged")
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > cache.limit:
            raise ArchiveError(f"{path} holds {size} bytes, and the cache's limit is {cache.limit}")
        try:
            manifest = _read_manifest(archive, path)
            _check_setup(manifest["setup"], setup, path)
            count = sum(1 for _ in _checked_entries(archive, manifest))
        except ArchiveError:
            raise
        except Exception as error:  # zipfile and each decompressor have errors of their own
            raise ArchiveError(f"{path} is damaged: {error}") from error
        for key, data in _checked_entries(archive, manifest):
            cache.write(key, data)
    return count


def _is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _MANIFEST in archive.namelist()
    except PermissionError:
        raise
    except Exception:
        return False


def _read_manifest(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    manifest = json.loads(archive.read(_MANIFEST))
    if not isinstance(manifest, dict) or not isinstance(manifest["format"], int):
        raise ValueError("its manifest has no format")
    if manifest["format"] > FORMAT:
        raise ArchiveError(
            f"{path} has format {manifest['format']}, from a newer Firesteel. "
            f"This one reads format {FORMAT}: upgrade it"
        )
    if not all(isinstance(manifest[part], dict) for part in ("setup", "entries")):
        raise ValueError("its manifest is malformed")
    return manifest


def _check_setup(theirs: Mapping[str, Any], ours: Mapping[str, str], path: Path) -> None:
    # A part that only one side has is no conflict: images for GPUs are often built without one.
    differences = [
        f"  {name}: {_difference(str(theirs[name]), ours[name])}"
        for name in ours
        if name in theirs and theirs[name] != ours[name]
    ]
    if differences:
        raise ArchiveError("\n".join([f"{path} was built for another setup:", *differences]))


def _difference(theirs: str, ours: str) -> str:
    their_words, our_words = set(theirs.split()), set(ours.split())
    if len(their_words & our_words) > 4:  # two long lists, of which little differs
        theirs = " ".join(sorted(their_words - our_words))
        ours = " ".join(sorted(our_words - their_words))
        return f"only the file has {theirs!r}, only this machine has {ours!r}"
    return f"the file has {theirs!r}, this machine has {ours!r}"


def _checked_entries(
    archive: zipfile.ZipFile, manifest: Mapping[str, Any]
) -> Iterator[tuple[str, bytes]]:
    for key, checksum in manifest["entries"].items():
        if not KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not the name of an entry")
        data = archive.read(key)
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError(f"entry {key} fails its checksum")
        yield key, data


def this_setup() -> dict[str, str]:
    """What entries depend on. Their keys hold it too, so this only serves to explain a mismatch."""
    import torch

    from firesteel.targets.cpu.build import host_chip, toolchain

    chip = host_chip()
    setup = {
        "Firesteel version": __version__,
        "Firesteel source": source_digest(),
        "torch version": str(torch.__version__),
        "Python version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "LLVM version": toolchain(),
        "system": chip.triple,
        "chip": chip.name,
        "chip features": " ".join(sorted(chip.features)),
    }
    if arch := Settings().cuda_arch:
        setup["GPU"] = arch
    elif torch.cuda.is_available():
        setup["GPU"] = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return setup
