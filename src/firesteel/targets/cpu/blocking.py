"""Chooses the blocks of a matrix product, for a device's caches and threads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from firesteel.ir.device import Device
from firesteel.targets.cpu.multiply import Tile

DEEPEST_PANEL = 1024  # terms that one register adds up, in which rounding errors grow
USUAL_WIDTH, WIDEST_PANEL = 64, 256
_PANEL_SHARE = 0.4  # of the cache. The rest is for rows, sums and what is fetched ahead.
_BAND_BYTES = 24 << 10  # The sums of a band stay in the first-level cache for the epilogue.
_TALLEST_BAND = 48
# In cycles for an element.
PACKING, _READING, _WAITING = 0.5, 0.04, 0.7
_IMBALANCE = 0.1  # the share of one item for which the other threads wait in the end
_ITEMS_FOR_A_THREAD = 16


@dataclass(frozen=True)
class Shape:
    batch: int
    rows: int
    columns: int
    depth: int  # of one panel
    is_deeper: bool  # whether the sums take several panels, of which a thread can then keep none
    packs_rows: bool
    band_multiple: int  # of rows, that the epilogue is quicker with


class Blocking(NamedTuple):
    width: int  # of a panel
    rows: int  # of an item
    band: int  # rows that are multiplied and finished together


def deepest_panel(device: Device, packs_rows: bool) -> int:
    """It does not depend on the number of threads, so neither do results. Rows are packed anew for
    each panel, so panels are then shallow and wide."""
    width = WIDEST_PANEL if packs_rows else USUAL_WIDTH
    return min(int(device.cache_bytes * _PANEL_SHARE) // (4 * width), DEEPEST_PANEL)


def choose_blocking(shape: Shape, tile: Tile, device: Device) -> Blocking:
    step = tile.vectors * device.lanes
    room = int(device.cache_bytes * _PANEL_SHARE) // (4 * max(shape.depth, 1))
    widest = max(min(room, WIDEST_PANEL, shape.columns + step - 1), step)
    tiles = -(-max(shape.rows, 1) // tile.height)

    def cycles(option: tuple[int, int]) -> float:
        width, blocks = option
        rows, columns = -(-tiles // blocks) * tile.height, min(width, shape.columns)
        reading = PACKING if shape.packs_rows else _READING
        item = rows * columns / (2 * device.lanes) + columns * PACKING + rows * reading
        items = shape.batch * -(-shape.columns // width) * blocks
        first = columns * _WAITING  # Nothing has fetched a thread's first panel.
        if shape.is_deeper:
            return item * (-(-items // device.threads) + _IMBALANCE)
        whole = shape.batch * blocks * shape.columns / columns
        return first + item * max(whole / device.threads, 1)

    def counts(width: int) -> range:
        fewest = -(-4 * shape.rows * width // (device.cache_bytes // 2)) if shape.is_deeper else 1
        return range(max(fewest, 1), max(min(tiles, fewest + 2 * device.threads), fewest, 1) + 1)

    options = [(width, n) for width in range(step, widest + 1, step) for n in counts(width)]
    width, blocks = min(options, key=cycles) if shape.columns else options[0]
    unit = math.lcm(tile.height, shape.band_multiple)
    unit = unit if tiles * tile.height >= blocks * unit else tile.height
    tallest = _TALLEST_BAND if shape.packs_rows else min(_BAND_BYTES // (4 * width), _TALLEST_BAND)
    band = max(tallest // unit, 1) * unit
    if not shape.is_deeper:  # A thread keeps its panel, so small items cost nothing.
        panels = shape.batch * -(-shape.columns // width)
        blocks = max(blocks, -(-_ITEMS_FOR_A_THREAD * device.threads // max(panels, 1)))
    rows = -(-tiles // blocks) * tile.height
    band = min(band, -(-rows // unit) * unit)
    return Blocking(width, -(-rows // band) * band, band)
