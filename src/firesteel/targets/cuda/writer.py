"""What the emitter asks of the code for each kind of kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, hint
from firesteel.ir.memory import Handle
from firesteel.ir.scalar import Expr, argument
from firesteel.targets.cuda.body import Body
from firesteel.targets.cuda.points import variable

_FEW_BLOCKS = 256


class Writer(ABC):
    """It writes a kernel's body, in which `block` is the number of the block of threads."""

    body: Body
    threads: int
    blocks: Index
    counts: tuple[Index, ...]  # the largest numbers that it makes, beside the kernel's own indices
    shared_bytes = 0  # of the array `shared`
    resident_blocks = 0  # if not 0, so many must fit the registers of a multiprocessor at once
    definitions = ""  # C that the kernel calls, beyond the prelude

    @abstractmethod
    def write(self) -> None:
        """It calls `await_inputs()` before it touches memory that an earlier kernel may, and
        may call `admit_next()` to let the next kernel start."""

    @property
    def is_small(self) -> bool:
        """Whether its time is that of starting, and of waiting for one load after another."""
        return hint(self.blocks) <= _FEW_BLOCKS

    def begin(self) -> None:
        """Beside a large kernel, the next one's blocks would gather where there is room first."""
        self.body.line("admit_next(), await_inputs();" if self.is_small else "await_inputs();")

    def named(self, text: str, dtype: DType) -> Expr:
        """An expression that stands for this C."""
        self.body.bind(node := argument(Handle(text, ""), dtype), text)
        return node

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        self.body.line("#pragma unroll")
        with self.body.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield variable(name, count)
