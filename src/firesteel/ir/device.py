"""All that lowering and scheduling know of the hardware. They never ask the host machine."""

from collections.abc import Mapping
from dataclasses import dataclass

from firesteel.ir.dtypes import DType


@dataclass(frozen=True)
class Tuning:
    # Inlining. An op counts 1, and a costly one (a division, `exp`) counts `costly_op`.
    costly_op: int
    recomputed_ops: int  # the most that a value with several uses may cost
    broadcast_ops: int  # the same, for one that is read many times over
    few_reads: int  # below this many reads in all, recomputing costs less than another launch
    # Splitting reductions. Below `enough_rows` rows, long rows are cut into `row_chunk` pieces.
    enough_rows: int
    row_chunk: int
    # A reduction down columns is cut into this many rows at a time.
    column_chunk: int
    longest_column_chunk: int  # what that grows to, where there would be very many chunks
    enough_columns: int
    small_matrix: int  # elements; one launch reduces its columns sooner than two
    shares_launches: bool  # whether many small, equal kernels become one launch


@dataclass(frozen=True)
class Device:
    name: str  # as torch spells it, and as buffers name it: "cpu" or "cuda:1"
    kind: str
    lanes: int  # float32s in a vector, or threads in a warp
    threads: int  # that run at once
    matrix_units: frozenset[DType]  # the types that have instructions for matrix products
    tuning: Tuning
    cache_bytes: int = 1 << 19  # the second level, which a CPU's core has to itself


Devices = Mapping[str, Device]  # by name
