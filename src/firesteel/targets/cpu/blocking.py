"""Chooses the tile and the blocks of a matrix product, for a device's caches and threads.

None of these choices changes the order of a sum, but for a panel's depth.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from firesteel.ir.device import Device
from firesteel.ir.kinds.contraction import WIDEST_PANEL
from firesteel.targets.cpu.multiply import Tile, tiles_for

DEEPEST_PANEL = 1024  # terms
USUAL_WIDTH = 64  # of a panel
_PANEL_SHARE = 0.4  # of the cache. The rest is for rows, sums and what is fetched ahead.
_BAND_BYTES = 24 << 10  # The sums of a band stay in the first-level cache for the epilogue.
_TALLEST_BAND = 56
# In cycles for an element: to pack it, to read it where it lies, to wait for it from memory, and
# to have it fetched ahead from there.
_PACKING, _READING, _WAITING, _FETCHING = 0.5, 0.04, 0.7, 0.25
_IMBALANCE = 0.1  # the share of one item for which the other threads wait in the end
_ITEMS_FOR_A_THREAD = 16


@dataclass(frozen=True)
class ProductShape:
    batch: int
    rows: int
    columns: int
    widest: int  # of a panel
    keeps_panel: bool  # whether a thread's next item may use the same panel, as it has all terms
    packs_rows: bool
    band_multiple: int = 1  # of rows, that the epilogue is quicker with


class Blocking(NamedTuple):
    tile: Tile
    width: int  # of a panel
    rows: int  # of an item
    band: int  # rows that are multiplied and finished together
    setup: int  # about how many items take as long as packing a panel


def deepest_panel(device: Device, packs_rows: bool) -> int:
    """It does not depend on the number of threads, so neither do results. Rows are packed anew for
    each panel, so panels are then shallow and wide."""
    return min(_room(device) // (WIDEST_PANEL if packs_rows else USUAL_WIDTH), DEEPEST_PANEL)


def widest_panel(device: Device, depth: int) -> int:
    return min(_room(device) // depth, WIDEST_PANEL)


def _room(device: Device) -> int:
    return int(device.cache_bytes * _PANEL_SHARE) // 4


def _pieces(whole: int, piece: int) -> int:
    return max(-(-whole // piece), 1)


def choose_blocking(shape: ProductShape, device: Device) -> Blocking:
    options = [
        (tile, width, blocks)
        for tile in tiles_for(shape.columns, device.lanes)
        for width in _widths(shape, tile.vectors * device.lanes)
        for blocks in _block_counts(shape, device, tile, width)
    ]
    tile, width, blocks = min(options, key=lambda each: _cycles(shape, device, *each))
    rows = _pieces(_pieces(shape.rows, tile.height), blocks) * tile.height
    tallest = _TALLEST_BAND if shape.packs_rows else min(_BAND_BYTES // (4 * width), _TALLEST_BAND)
    unit = math.lcm(tile.height, shape.band_multiple)
    unit = unit if rows % unit == 0 and unit <= _TALLEST_BAND else tile.height
    band = _pieces(rows, _pieces(rows, tallest) * unit) * unit
    bands = _pieces(rows, band)
    if shape.keeps_panel:  # Smaller items then cost nothing, and even out the threads.
        items = shape.batch * _pieces(shape.columns, width) * _pieces(shape.rows, band)
        bands = max(min(bands, items // (_ITEMS_FOR_A_THREAD * device.threads)), 1)
    rows = bands * band
    setup = (_PACKING + _WAITING) * 2 * device.lanes / rows if shape.keeps_panel else 0
    return Blocking(tile, width, rows, band, math.ceil(setup))


def _widths(shape: ProductShape, strip: int) -> range:
    return range(strip, max(min(shape.widest, shape.columns + strip - 1), strip) + 1, strip)


def _block_counts(shape: ProductShape, device: Device, tile: Tile, width: int) -> list[int]:
    """From the fewest whose sums fit the cache: those that fill another turn of the threads."""
    panels = max(shape.batch, 1) * _pieces(shape.columns, width)
    if shape.keeps_panel:  # A thread's items go through one panel's rows, and then the next's.
        return [min(_pieces(device.threads, panels), _pieces(shape.rows, tile.height))]
    fewest = _pieces(4 * shape.rows * width, device.cache_bytes // 2)
    first = _pieces(panels * fewest, device.threads)
    counts = (turns * device.threads // panels for turns in range(first, first + 4))
    most = _pieces(shape.rows, tile.height)
    return sorted({fewest, *(count for count in counts if fewest < count <= most)})


def _cycles(shape: ProductShape, device: Device, tile: Tile, width: int, blocks: int) -> float:
    """Of the busiest thread, for one term of every sum."""
    tiles, vectors = _pieces(shape.rows, tile.height), _pieces(shape.columns, device.lanes)
    whole, rest = divmod(vectors, tile.vectors)
    across = whole * tile.cycles + (Tile(tile.height, rest).cycles if rest else 0)
    columns, panels = min(width, vectors * device.lanes), _pieces(shape.columns, width)
    share = columns / (vectors * device.lanes)  # of one whole panel in all
    rows = _pieces(tiles, blocks) * tile.height
    reading = _PACKING if shape.packs_rows else _READING
    item = rows * (across * share / tile.height + reading) + columns * _PACKING
    # Nothing has fetched a thread's first panel, and another core may have its rows.
    waiting = columns * _WAITING + rows * _FETCHING
    if shape.keeps_panel:
        return waiting + item * max(shape.batch * blocks / share / device.threads, 1)
    return waiting + item * (_pieces(shape.batch * panels * blocks, device.threads) + _IMBALANCE)
