"""Writes expressions and stores as the statements of a C function, each value once."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firesteel.ir.algebra import Substitution, is_nonnegative
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, Poly, bounds, from_terms, hint, sorted_terms, terms_of
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Store
from firesteel.ir.scalar import (
    DIVISION_BY_ZERO,
    FALSE,
    TRUE,
    Expr,
    cast,
    replaced,
    under,
    values_in,
    walk,
)
from firesteel.targets.cuda.geometry import WIDEST_ACCESS
from firesteel.targets.cuda.operations import (
    C_TYPE,
    convert,
    from_byte,
    literal,
    operate,
    stored_as,
)


@dataclass(frozen=True)
class Write:
    buffer: Buffer
    index: Index
    value: Expr
    when: Expr

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, self.when, *values_in(self.index))


def writes_at(
    stores: Sequence[Store],
    point: dict[Atom, Index],
    exists: Expr = TRUE,
    given: Mapping[Expr, Expr] = {},
) -> list[Write]:
    """The stores at one point, with what is `given` for their structured expressions."""
    at, roots = Substitution(point), [root for store in stores for root in store.roots]
    values = dict(zip(roots, replaced(roots, given, at, under(exists)), strict=True))
    return [Write(store.buffer, at(store.index), values[store.value], exists) for store in stores]


class Body:
    def __init__(self, names: Mapping[Any, str], index_bits: int, has_packs: bool) -> None:
        """`names` has the C name of each buffer, handle and symbol."""
        self.lines: list[str] = []
        # What the packs take for granted, and a launch must check.
        self.aligned: set[Buffer] = set()
        self.multiples: dict[Poly, int] = {}
        self.index_type = f"i{index_bits}"
        self._names, self._bits, self._has_packs = dict(names), index_bits, has_packs
        self.read_once: set[Buffer] = set()  # No cache need keep these.
        self.functions: dict[tuple[str, DType], str] = {}  # in place of the usual ones for an op
        self._shared: set[Buffer] = set()
        self._known: dict[Any, str] = {}
        self._packs: dict[Expr, tuple[Index, int, int]] = {}  # a load's start, length and place
        self._in_words: dict[str, tuple[str, int]] = {}  # by an element's C: its word and place
        self._depth, self._count = 1, 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def declare(self, c_type: str, text: str) -> str:
        self._count += 1
        self.line(f"{c_type} v{self._count} = {text};")
        return f"v{self._count}"

    def let(self, c_type: str, text: str) -> str:
        if (c_type, text) not in self._known:
            self._known[c_type, text] = self.declare(c_type, text)
        return self._known[c_type, text]

    def bind(self, node: Expr, name: str) -> None:
        self._known[node] = name

    def share(self, buffer: Buffer, pointer: str) -> None:
        """Say where in shared memory a buffer lies."""
        self._names[buffer] = self.declare("auto", pointer)
        self._shared.add(buffer)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        outside = dict(self._known)
        self.line(f"{heading} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._known = outside

    def assume_multiple(self, size: Index, factor: int) -> None:
        if isinstance(size, Poly) and any(scale % factor for scale in size.terms.values()):
            self.multiples[size] = max(self.multiples.get(size, 1), factor)

    def value(self, root: Expr) -> str:
        return self.values([root])[0]

    def fetch(self, roots: Iterable[Expr]) -> None:
        """Start the loads that need no result of the kernel's own, long before their use."""
        late: set[Expr] = set()
        nodes = list(walk(roots))
        for node in nodes:
            is_own = node.op == "argument" and node.attr not in self._names
            if is_own or node.op in ("check", "reduce") or not late.isdisjoint(node.children):
                late.add(node)
        self.values([node for node in nodes if node.op == "load" and node not in late])
        self.line("__syncwarp();")  # Without it, the assembler would put them off again.

    def pairs(self, numbers: Sequence[Expr]) -> list[str]:
        """16-bit floats, two to a word. One instruction rounds two."""
        if all(each.op == "cast" for each in numbers):
            wide = self.values([cast(each.args[0], DType.float32) for each in numbers])
            pairs = zip(wide[::2], wide[1::2], strict=True)
            return [self.let("u32", f"pair_of_{numbers[0].dtype}({a}, {b})") for a, b in pairs]
        halves, words = self.values(numbers), []
        for low, high in zip(halves[::2], halves[1::2], strict=True):
            word, place = self._in_words.get(low, ("", 1))
            is_whole = not place and self._in_words.get(high) == (word, 1)
            words.append(word if is_whole else f"({low} | u32({high}) << 16)")
        return words

    def values(self, roots: Sequence[Expr]) -> list[str]:
        """Loads come as early as they can, so that they are all in flight together."""
        known = self._known
        nodes = [node for node in walk(roots, lambda each: each not in known) if node not in known]
        loads = [node for node in nodes if node.op == "load"]
        self._plan_packs(loads)
        for node in [*walk(loads, lambda each: each not in known), *nodes]:
            if node not in known:
                known[node] = self._evaluate(node)
        return [known[root] for root in roots]

    def _evaluate(self, node: Expr) -> str:
        args = [self._known[arg] for arg in node.args]
        index: Any = node.index
        match node.op:
            case "const":
                return literal(node.number, node.dtype)
            case "argument":
                text = self._names[node.attr]
            case "index":
                text = self.index(index)
            case "holds":
                text = f"{self.index(index)} >= 0"
            case "load":
                return self._load(node, index, args)
            case "check" if node.attr == DIVISION_BY_ZERO:  # On a GPU, eager mode gives any value.
                text = args[0]
            case "check":
                message = node.attr.message.replace("{value} ", "").replace("{value}", "")
                self.line(f"if (!{args[1]}) fail({json.dumps(message)});")
                text = f"{args[1]} ? {args[0]} : 0"
            case "cast" if _widens_a_byte(node) and (byte := self._byte_behind(node)):
                text = from_byte(*byte, node.args[0].dtype)
            case "cast" if _widens_a_bfloat16(node) and args[0] in self._in_words:
                word, is_high = self._in_words[args[0]]
                text = f"__uint_as_float({word} {'& 0xFFFF0000' if is_high else '<< 16'})"
            case "sub" if _centres_a_byte(node) and (byte := self._byte_behind(node.args[0])):
                text = from_byte(*byte, node.args[0].args[0].dtype, node.args[1].number)
            case "and" | "shr" if _takes_bits_of_a_byte(node) and args[0] in self._in_words:
                return self._bits_of_a_byte(node, *self._in_words[args[0]])
            case "cast":
                text = convert(args[0], node.args[0].dtype, node.dtype)
            case "where":
                text = "{} ? {} : {}".format(*args)
            case op if (op, node.dtype) in self.functions:
                text = f"{self.functions[op, node.dtype]}({args[0]})"
            case _:
                text = operate(node.op, node.args[0].dtype, *args)
        return self.declare(C_TYPE[node.dtype], text)

    def _byte_behind(self, cast: Expr) -> tuple[str, int] | None:
        return self._in_words.get(self._known.get(cast.args[0], ""))

    def _bits_of_a_byte(self, node: Expr, word: str, place: int) -> str:
        """Packed weights come apart four bytes at a time."""
        number = node.args[1].number
        shift, mask = (number, 0xFF >> number) if node.op == "shr" else (0, number & 0xFF)
        word = self.let("u32", f"{word} >> {shift} & {mask * 0x01010101:#x}")
        element = f"{C_TYPE[node.dtype]}({word} >> {8 * place})"
        self._in_words[element] = word, place
        return element

    def _load(self, node: Expr, index: Index, mask: list[str]) -> str:
        if node not in self._packs:
            element = "{}[{}]".format(*self._address(node.attr, index))
            return self.declare(
                C_TYPE[node.dtype], f"{mask[0]} ? {element} : 0" if mask else element
            )
        start, length, place = self._packs[node]
        arguments = ", ".join(["{} + {}".format(*self._address(node.attr, start)), *mask])
        is_passing = node.attr in self.read_once and length * node.dtype.size == WIDEST_ACCESS
        function = "load_once" if is_passing and not mask else f"load<{length}>"
        pack = self.let(f"Pack<{stored_as(node.dtype)}, {length}>", f"{function}({arguments})")
        element, size = f"{pack}.at[{place}]", node.dtype.size
        if size < 4 <= length * size:
            self._in_words[element] = f"{pack}.words[{place * size // 4}]", place % (4 // size)
        return f"bool({element})" if node.dtype is DType.bool else element

    def one_access(self, first: Expr, count: int) -> str | None:
        """The address of a load, if so many elements from there on can move as one."""
        if first.op != "load" or first.index is None:
            return None
        base, offset = _base_and_offset(first.index)
        if self._runs(first.attr, base, range(offset, offset + count)) != [(offset, count)]:
            return None
        self.values(values_in(first.index))
        return "{} + {}".format(*self._address(first.attr, first.index))

    def _address(self, buffer: Buffer, index: Index) -> tuple[str, str]:
        return self._names[buffer], self.index(index)

    def write(self, writes: Iterable[Write]) -> None:
        """Every value is computed before any is stored, since a store may land on an input."""
        writes = [write for write in writes if write.when is not FALSE]
        self.values([node for write in writes for node in write.roots])
        groups: dict[tuple[Buffer, Expr, Index], dict[int, str]] = defaultdict(dict)
        for write in writes:
            base, offset = _base_and_offset(write.index)
            groups[write.buffer, write.when, base][offset] = self._known[write.value]
        for (buffer, when, base), values in groups.items():
            condition = "" if when is TRUE else f"if ({self._known[when]}) "
            for start, length in self._runs(buffer, base, values):
                name, index = self._address(buffer, base + start)
                row = ", ".join(values[start + place] for place in range(length))
                many = "store_shared" if buffer in self._shared else "store"
                store = (
                    f"{many}({name} + {index}, {row})" if length > 1 else f"{name}[{index}] = {row}"
                )
                self.line(f"{condition}{store};")

    def _plan_packs(self, loads: Iterable[Expr]) -> None:
        groups: dict[tuple[Buffer, Any, Index], dict[int, Expr]] = defaultdict(dict)
        for node in loads:
            base, offset = _base_and_offset(node.index)  # type: ignore[arg-type]
            groups[node.attr, node.args, base][offset] = node
        for (buffer, _mask, base), nodes in groups.items():
            for start, length in self._runs(buffer, base, nodes):
                for place in range(length) if length > 1 else ():
                    self._packs[nodes[start + place]] = (base + start, length, place)

    def _runs(self, buffer: Buffer, base: Index, offsets: Collection[int]) -> list[tuple[int, int]]:
        """Cover the offsets from `base` with aligned runs, each a start and a length."""
        steps = _steps_of(base) if self._has_packs and len(offsets) > 1 else [1]
        longest = WIDEST_ACCESS // buffer.dtype.size
        while any(hint(step) % longest for step in steps):
            longest //= 2
        runs: list[tuple[int, int]] = []
        for start in sorted(offsets):
            if not runs or start >= sum(runs[-1]):
                length = longest
                while start % length or any(start + n not in offsets for n in range(length)):
                    length //= 2
                runs.append((start, length))
        if (used := max(length for _, length in runs)) > 1:
            self.aligned.add(buffer)
            for step in steps:
                self.assume_multiple(step, used)
        return runs

    def index(self, index: Index) -> str:
        """A name or a literal."""
        if not isinstance(index, Poly):
            return f"i{self._bits}({index})" if index < 0 or self._bits == 64 else str(index)
        if index not in self._known:
            base, offset = _base_and_offset(index)
            if offset:
                terms = [self.index(base), str(offset)]
            else:
                terms = [
                    " * ".join([*map(self._atom, atoms), *[str(scale)] * (scale != 1)])
                    for atoms, scale in sorted_terms(index)
                ]
            text = " + ".join(terms)
            self._known[index] = text if text.isidentifier() else self.let(f"i{self._bits}", text)
        return self._known[index]

    def _atom(self, atom: Atom) -> str:
        signed, unsigned = f"i{self._bits}", f"u{self._bits}"
        if atom.kind == "symbol":
            return self._names[atom]
        if atom.kind == "axis":  # Its variable may be narrower, or unsigned.
            return atom.args[0] if self._bits == 32 else f"{signed}({atom.args[0]})"
        if atom.kind == "value":
            return self.let(signed, self._known[atom.args[0]])
        left, right = map(self.index, atom.args)
        if atom.kind in ("min", "max"):
            return self.let(signed, f"{atom.kind}imum<{signed}>({left}, {right})")
        if bounds(atom.args[1])[0] < 1:  # it is zero only where no point exists
            right = self.let(signed, f"maximum<{signed}>({right}, 1)")
        if is_nonnegative(atom.args[0]):
            quotient = self.let(signed, f"{unsigned}({left}) / {unsigned}({right})")
        else:
            quotient = self.let(signed, f"floor_divide<{signed}>({left}, {right})")
        return quotient if atom.kind == "//" else self.let(signed, f"{left} - {quotient} * {right}")


def _widens_a_byte(cast: Expr) -> bool:
    return cast.dtype is DType.float32 and cast.args[0].dtype in (DType.int8, DType.uint8)


def _widens_a_bfloat16(cast: Expr) -> bool:
    return cast.dtype is DType.float32 and cast.args[0].dtype is DType.bfloat16


def _centres_a_byte(difference: Expr) -> bool:
    value, centre = difference.args
    is_whole = centre.op == "const" and centre.number in range(-128, 256)
    return is_whole and value.op == "cast" and _widens_a_byte(value)


def _takes_bits_of_a_byte(node: Expr) -> bool:
    if node.args[1].op != "const" or node.dtype not in (DType.int8, DType.uint8):
        return False
    return node.op == "and" or (node.dtype is DType.uint8 and node.args[1].number < 8)


def _base_and_offset(index: Index) -> tuple[Index, int]:
    offset = terms_of(index).get((), 0)
    return (index - offset if offset else index), offset


def _steps_of(index: Index) -> list[Index]:
    """Sizes such that the index is a sum of their multiples."""
    steps: dict[tuple[Atom, ...], dict[tuple[Atom, ...], int]] = defaultdict(dict)
    for monomial, scale in terms_of(index).items():
        varying = tuple(atom for atom in monomial if atom.varies)
        steps[varying][tuple(atom for atom in monomial if not atom.varies)] = scale
    return [from_terms(terms) for terms in steps.values()]
