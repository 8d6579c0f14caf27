"""`firesteel cache`: look at, empty and ship the disk cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from firesteel.cache.archive import ArchiveError, export_cache, import_cache, this_setup
from firesteel.cache.store import Cache
from firesteel.settings import cache_folder


@click.group()
def cache() -> None:
    """Look at, empty or ship the cache of compiled code."""


@cache.command()
def info() -> None:
    """Show where the cache is and how full it is."""
    store = Cache(cache_folder())
    with _plain_errors():
        entries = store.entries()
    click.echo(f"Folder:  {store.folder}")
    click.echo(f"Entries: {len(entries)}")
    click.echo(f"Size:    {_size(sum(entry.size for entry in entries))} of {_size(store.limit)}")


@cache.command()
def clear() -> None:
    """Remove all entries. Other files in the folder stay."""
    store = Cache(cache_folder())
    with _plain_errors():
        count = len(store.entries())
        store.clear()
    click.echo(f"Removed {_entries(count)} from {store.folder}")


@cache.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(file: Path) -> None:
    """Write the cache to FILE, for machines like this one."""
    if not file.parent.is_dir():
        raise click.ClickException(f"the folder {file.parent} does not exist")
    with _plain_errors():
        count = export_cache(Cache(cache_folder()), file, this_setup())
    click.echo(f"Exported {_entries(count)} to {file} ({_size(file.stat().st_size)})")


@cache.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def import_(file: Path) -> None:
    """Add the entries of FILE. They are code that will run: import only what you trust."""
    store = Cache(cache_folder())
    with _plain_errors():
        count = import_cache(store, file, this_setup())
    click.echo(f"Imported {_entries(count)} into {store.folder}")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ArchiveError, OSError) as error:
        raise click.ClickException(str(error)) from error


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count} entries"


def _size(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} bytes"
