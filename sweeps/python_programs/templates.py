"""The pieces of which the programs are made.

Holes: `$v` is a variable of the kind, and `$w` another or the same. `$i` is a small integer, `$k` a
key, `$e` any element, and `$body` a block. The function's arguments are `x`, `n`, `f` and `s`.
"""

from typing import NamedTuple

IMPORTS = """\
import bisect, contextlib, copy, dataclasses, functools, heapq, itertools, math, random, types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
import numpy as np
import torch
"""


class Kind(NamedTuple):
    """Each of the first three is a list of alternatives, with ` ; ` or a new line between them."""

    values: str
    reads: str
    writes: str
    definitions: str = ""


def alternatives(text: str) -> list[str]:
    return [
        each.strip() for line in text.splitlines() for each in line.split(" ; ") if each.strip()
    ]


_SEQUENCE_READS = """
    len($v) ; $v[0] ; $v[-1] ; $v[$i] ; $e in $v ; $v.count($i) ; $v.index($i) ; list($v) ; bool($v)
    tuple(reversed($v)) ; $v == $w ; $v is $w ; $v + $w ; $v * 2 ; list(zip($v, $w)) ; $v
    [each for each in $v if each is not None] ; list(enumerate($v, $i)) ; copy.copy($v)
"""
_SEQUENCE_WRITES = """
    $v.append($e) ; $v.append($e) ; $v.extend([$e, $i]) ; $v.insert($i, $e) ; $v.remove($i)
    $v.reverse() ; $v.clear() ; $v[$i] = $e ; del $v[$i] ; $v += [$e] ; $v *= 2 ; $v.extend($w)
    out.append($v.pop()) ; $v[0], $v[-1] = $v[-1], $v[0]
"""
_MAPPING_READS = """
    len($v) ; $v[$k] ; $v.get($k) ; $v.get($k, $i) ; $k in $v ; list($v) ; list($v.values()) ; $v
    list($v.items()) ; next(iter($v)) ; list(reversed($v)) ; $v == $w ; $v is $w ; $v.copy()
    $v | $w ; {**$v, $k: $e} ; dict($v) ; bool($v) ; sorted($v) ; $v.keys() == $w.keys()
    {key: value for key, value in $v.items() if key != $k}
"""
_MAPPING_WRITES = """
    $v[$k] = $e ; $v[$k] = $e ; $v[$k] += 1 ; del $v[$k] ; $v.update({$k: $i}) ; $v.update($w)
    $v.update(d=$i) ; $v.clear() ; $v |= {$k: $i} ; $v[$k] = $v.pop($k, 0)
    out.append($v.pop($k)) ; out.append($v.pop($k, None)) ; out.append($v.popitem())
    out.append($v.setdefault($k, $e))
"""
_OBJECT_READS = """
    $v.a ; $v.b ; $v is $w ; $v ; hasattr($v, $k) ; getattr($v, $k, None) ; $v == $w
    type($v).__name__ ; copy.copy($v)
"""
_OBJECT_WRITES = """
    $v.a = $e ; $v.b = $i ; $v.b += 1 ; $v.a, $v.b = $v.b, $v.a ; setattr($v, $k, $i) ; del $v.a
    $v.a = $w.b
"""
_DRAWS = """
    $v.random() ; $v.randint(0, 9) ; $v.uniform(0.5, 1.5) ; $v.randrange(1, 9 + $i) ; $v.gauss(0, 1)
    $v.choice([1, 2, 3]) ; $v.sample(range(9), 2) ; $v.getrandbits(70) ; $v.choices('abc', k=2)
    $v.random() < 0.5 ; x * $v.uniform(0.5, 1.5) ; x.long() + $v.randint(0, 9) ; $v.expovariate(2)
"""

KINDS = {
    "int": Kind(
        "0 ; 2 ; 7",
        "$v ; $v + n ; $v * f ; $v // 2 ; -$v % 3 ; $v > n ; max($v, n) ; x * $v ; f'{$v}:{s}'"
        " ; divmod($v, 2) ; $v / 4 ; $v == $w ; isinstance($v, int) ; str($v) ; $v << 62",
        "$v += 1 ; $v += n ; $v = $i ; $v = ($v * 3 + 1) % 5 ; $v, $w = $w, $v",
    ),
    "float": Kind(
        "0.5 ; -1.25 ; 0.1",
        "$v ; $v + f ; int($v) ; round($v, 1) ; $v < f ; x * $v ; math.floor($v) ; abs($v)"
        " ; $v % 0.75 ; min($v, n) ; f'{$v:.2f}' ; $v**2 ; type($v).__name__ ; round($v)",
        "$v *= 0.5 ; $v += f ; $v = f ; $v = 0.9 * $v + 0.1 * n ; $v = -$v",
    ),
    "str": Kind(
        "'a' ; 'b c'",
        "$v ; $v + s ; $v.upper() ; $v.split() ; len($v) ; $v == s ; '%s %d' % ($v, n) ; $v[::-1]",
        "$v += s ; $v = s ; $v = f'{s}{n}' ; $v = $v[:1] * 2",
    ),
    "tensor": Kind(
        "torch.ones(3) ; torch.zeros(3)",
        "$v ; $v + x ; $v is $w ; $v.shape[0] ; $v.tolist() ; getattr($v, 'tag', None)",
        "$v += x ; $v = $v + x ; $v.zero_() ; $v.copy_(x) ; $v = x ; $v.tag = $i",
    ),
    "list": Kind(
        "[1, 2, 3] ; [3, 0, 2, 1] ; [0]",
        _SEQUENCE_READS
        + "$v[1:] ; $v[::-1] ; sorted($v) ; sum($v) ; max($v) ; $v < $w ; $v.copy()",
        _SEQUENCE_WRITES
        + """
        $v.sort() ; $v.sort(key=lambda each: -each) ; $v.sort(reverse=True) ; $v[1:2] = [$e, $i]
        del $v[:1] ; $v[:] = $w ; out.append($v.pop(0)) ; heapq.heappush($v, $i)
        bisect.insort($v, $i) ; random.shuffle($v) ; list.append($v, $e)
        """,
    ),
    "deque": Kind(
        "deque([1, 2, 3]) ; deque([0, 2], maxlen=3) ; deque([3, 1], 2)",
        _SEQUENCE_READS + "$v.maxlen ; $v.copy()",
        _SEQUENCE_WRITES
        + """
        $v.appendleft($e) ; $v.extendleft([$e, $i]) ; $v.rotate($i) ; out.append($v.popleft())
        """,
    ),
    "dict": Kind(
        "{'a': 1, 'b': 2} ; {'c': 0, 'b': 3, 'a': 2} ; {}", _MAPPING_READS, _MAPPING_WRITES
    ),
    "OrderedDict": Kind(
        "OrderedDict(a=1, b=2, c=3) ; OrderedDict(b=0, a=2)",
        _MAPPING_READS,
        _MAPPING_WRITES
        + """
        $v.move_to_end($k) ; $v.move_to_end($k, last=False) ; out.append($v.popitem(last=False))
        """,
    ),
    "defaultdict": Kind(
        "defaultdict(int, a=1) ; defaultdict(list) ; defaultdict(lambda: 5, b=2, a=0)",
        _MAPPING_READS,
        _MAPPING_WRITES + "$v[$k] ; $v.default_factory = float",
    ),
    "Counter": Kind(
        "Counter('abca') ; Counter(b=2)",
        _MAPPING_READS + "$v.most_common(1) ; $v.total() ; $v + $w ; $v - $w",
        _MAPPING_WRITES + "$v.update([$k, $k]) ; $v.subtract([$k]) ; $v += $w ; $v -= Counter('a')",
    ),
    "set": Kind(
        "{1, 2} ; {3, 0, 1} ; set()",
        """
        len($v) ; $i in $v ; sorted($v) ; $v | $w ; $v & {1, 2} ; $v - {$i} ; $v <= $w ; $v == $w
        $v.isdisjoint($w) ; frozenset($v) ; $v.copy() ; $v is $w ; bool($v) ; $v ; list($v)
        """,
        """
        $v.add($i) ; $v.discard($i) ; $v.remove($i) ; $v.clear() ; $v.update([$i, 5]) ; $v |= $w
        $v &= {0, 1} ; $v -= {$i} ; $v ^= {$i} ; $v.difference_update([$i]) ; out.append($v.pop())
        $v.intersection_update({1, $i}) ; $v.symmetric_difference_update({$i})
        """,
    ),
    "namedtuple": Kind(
        "Pair(1, [2]) ; Pair(a=0, b=[])",
        "$v.a ; $v[1] ; $v._asdict() ; $v == $w ; tuple($v) ; $v ; len($v.b) ; $v._fields",
        "$v = $v._replace(a=$e) ; $v.b.append($e) ; $v = Pair($i, $w.b) ; $v.a = 1",
        "Pair = namedtuple('Pair', 'a b')",
    ),
    "dataclass": Kind(
        "Record(1) ; Record(2, 3, [1]) ; Frozen(1, 2)",
        _OBJECT_READS + "dataclasses.replace($v, b=$i) ; dataclasses.astuple($v) ; len($v.c)",
        _OBJECT_WRITES + "$v.c.append($e) ; $v = dataclasses.replace($v, a=$i)",
        """
@dataclasses.dataclass
class Record:
    a: int
    b: int = 0
    c: list = dataclasses.field(default_factory=list)
@dataclasses.dataclass(frozen=True)
class Frozen:
    a: int
    b: int
    c: list = dataclasses.field(default_factory=list)""",
    ),
    "object": Kind(
        "Base(1) ; Derived(2)",
        _OBJECT_READS
        + """
        $v.twice ; $v.shared ; Base.shared ; $v.bump($i) ; $v.make() ; sorted(vars($v)) ; $v.cached
        isinstance($v, Derived) ; $v.__dict__.get($k) ; Derived.shared
        """,
        _OBJECT_WRITES
        + """
        $v.twice = $i ; $v.shared += 1 ; Base.shared += 1 ; type($v).shared = $i ; $v.bump(n)
        $v.__dict__[$k] = $i ; vars($v).update(b=$i) ; $v.__dict__.pop('cached', None)
        $v.bump = lambda by: -by ; $v.__class__ = Derived
        """,
        """
class Base:
    shared = 0
    def __init__(self, a):
        self.a, self.b = a, 0
    @property
    def twice(self):
        return self.b * 2
    @twice.setter
    def twice(self, value):
        self.b = value // 2
    @functools.cached_property
    def cached(self):
        return self.b + 10
    @classmethod
    def make(cls):
        cls.shared += 1
        return cls(cls.shared)
    def bump(self, by):
        self.b += by
        return self.b
class Derived(Base):
    def bump(self, by):
        return super().bump(by + 1) * 2""",
    ),
    "slots": Kind(
        "Slotted(1, 2) ; types.SimpleNamespace(a=1, b=2)",
        _OBJECT_READS,
        _OBJECT_WRITES,
        """
class Slotted:
    __slots__ = ('a', 'b', 'c')
    def __init__(self, a, b):
        self.a, self.b = a, b""",
    ),
    "dunder": Kind(
        "Bag([1, 2]) ; Bag([])",
        """
        len($v) ; $v[0] ; $i in $v ; list($v) ; bool($v) ; $v + $w ; 1 + $v ; $v == $w ; $v != $w
        $v($i) ; $v.missing ; $v ; str($v) ; $v < $w ; $v > $w ; $v.log
        """,
        "$v[0] = $e ; del $v[0] ; $v += $i ; $v.note = $i ; $v($e)",
        """
class Bag:
    def __init__(self, items):
        object.__setattr__(self, 'log', [])
        self.items = items
    def __setattr__(self, name, value):
        self.log.append(name)
        super().__setattr__(name, value)
    def __getattr__(self, name):
        if name.startswith('_'):
            raise AttributeError(name)
        return len(self.log)
    def __len__(self):
        return len(self.items)
    def __getitem__(self, index):
        return self.items[index]
    def __setitem__(self, index, value):
        self.items[index] = value
    def __delitem__(self, index):
        self.items.pop(index)
    def __add__(self, other):
        return Bag(self.items + other.items)
    def __radd__(self, other):
        return other + len(self)
    def __iadd__(self, item):
        self.items.append(item)
        return self
    def __eq__(self, other):
        return isinstance(other, Bag) and len(self) == len(other)
    def __lt__(self, other):
        return len(self) < len(other)
    def __call__(self, item):
        self.last = item
        return len(self)
    def __str__(self):
        return f'Bag of {len(self)}'""",
    ),
    "dict subclass": Kind(
        "Tally(a=1, b=2) ; Tally()",
        _MAPPING_READS + "$v.writes",
        _MAPPING_WRITES,
        """
class Tally(dict):
    writes = 0
    def __missing__(self, key):
        return -1
    def __setitem__(self, key, value):
        self.writes += 1
        super().__setitem__(key, value)""",
    ),
    "module": Kind(
        "Layer() ; Layer().eval()",
        _OBJECT_READS.replace(" ; copy.copy($v)", "")
        + "$v(x) ; $v.total ; $v.training ; [name for name, _ in $v.named_buffers()]",
        _OBJECT_WRITES
        + """
        x = $v(x) ; $v.total += x ; $v.total = x ; $v.eval() ; $v.train() ; $v.total.zero_()
        $v.register_buffer('extra', x) ; $v.inner = torch.nn.ReLU() ; $v.seen.clear()
        """,
        """
class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.seen, self.inner = 1, 0, [], torch.nn.Identity()
        self.register_buffer('total', torch.zeros(3))
    def forward(self, x):
        self.b += 1
        self.seen.append(self.training)
        return self.inner(x) + self.total if self.training else x""",
    ),
    "closure": Kind(
        "counter(0) ; counter(5)",
        "$v[0]($i) ; $v[1]() ; $v[1].__closure__[0].cell_contents ; list(map($v[0], [1, 2]))",
        "$v[0](n) ; functools.partial($v[0], 2)() ; $v[1].__closure__[0].cell_contents = $i",
        """
def counter(count):
    def add(by):
        nonlocal count
        count += by
        return count
    return add, lambda: count""",
    ),
    "iterator": Kind(
        """
        iter([1, 2, 3, 4, 5, 6]) ; itertools.count(3) ; itertools.cycle([1, 2, 3]) ; iter(range(9))
        squares(9) ; iter((4, 3, 2, 1)) ; enumerate('abcdef') ; map(abs, range(-9, 0))
        zip(range(7), 'abcdefg') ; reversed([1, 2, 3, 4, 5]) ; iter({'a': 1, 'b': 2, 'c': 3})
        """,
        """
        next($v) ; next($v, None) ; list(itertools.islice($v, 2)) ; list(zip(range(2), $v))
        $v is $w ; iter($v) is $v ; any(each for each in $v)
        """,
        "next($v, None) ; out.append($v.send($i)) ; $v.close()",
        """
def squares(count):
    for index in range(count):
        sent = yield index * index
        if sent:
            yield -sent""",
    ),
    "Random": Kind(
        "random.Random(1) ; random.Random(2)",
        _DRAWS,
        "$v.seed($i) ; $v.setstate($w.getstate()) ; $v.random()",
    ),
    "numpy generator": Kind(
        "np.random.default_rng(1) ; np.random.RandomState(2)",
        "$v.random() ; $v.normal(size=2) ; x * $v.uniform() ; $v.permutation(3)",
        "$v.random()",
    ),
    "torch generator": Kind(
        "torch.Generator().manual_seed(1)",
        "torch.rand(3, generator=$v) ; $v.initial_seed()",
        "$v.manual_seed($i) ; $v.set_state($w.get_state())",
    ),
    "global random state": Kind(
        "None",
        _DRAWS.replace("$v", "random") + "np.random.rand() ; torch.rand(3) ; torch.initial_seed()",
        "random.seed($i) ; np.random.seed($i) ; torch.manual_seed($i) ; random.random()",
    ),
    "settings": Kind(
        "None",
        """
        torch.ones(3) ; torch.get_default_dtype() ; torch.is_grad_enabled() ; x.long() / 2
        torch.are_deterministic_algorithms_enabled() ; torch.get_float32_matmul_precision()
        torch.is_autocast_enabled('cpu') ; torch.get_autocast_dtype('cpu') ; torch.Tensor([n, f])
        torch.Tensor(x.shape).shape ; x.new(n + 1, 2).shape ; torch.backends.mkldnn.enabled
        """,
        """
        torch.set_default_dtype(torch.float64) ; torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(n > 1) ; torch.use_deterministic_algorithms(n > 1)
        torch.set_float32_matmul_precision('high') ; torch.set_float32_matmul_precision('highest')
        torch.set_autocast_enabled('cpu', n > 1) ; torch.set_autocast_dtype('cpu', torch.float16)
        torch.backends.mkldnn.enabled = n > 1
        """,
    ),
}

# How a variable is reached, by the name that it is given.
HOMES = {
    "global": "g{}",
    "closure": "c{}",
    "argument": "p{}",
    "local": "v{}",
    "attribute": "box.a{}",
    "class attribute": "Box.k{}",
    "module attribute": "net.m{}",
    "item": "table['t{}']",
    "another file's global": "config.o{}",
}

HOLES = {
    "i": ["0", "1", "2", "3", "n", "n"],
    "k": ["'a'", "'b'", "'c'", "s", "s"],
    "e": ["0", "1", "2", "n", "n", "f", "s", "x", "None", "(n, s)", "[n]"],
}

# `$scope` declares the variables that a nested function may assign to.
BLOCKS = (
    "for _ in range(2):\n    $body",
    "for _ in range(n):\n    $body",
    "if n > 1:\n    $body",
    "if s == 'a':\n    $body\nelse:\n    $body",
    "if x.sum() > 0:\n    $body",
    "for i in (0, 1):\n    $body\n    if i == n:\n        break\nelse:\n    out.append('else')",
    "try:\n    $body\nexcept Exception as error:\n    out.append(type(error).__name__)",
    "try:\n    $body\nexcept LookupError:\n    $body\nelse:\n    out.append('else')",
    "try:\n    $body\nfinally:\n    $body",
    "try:\n    $body\n    if n == 2:\n        raise ValueError(s)\n    $body\n"
    "except ValueError as error:\n    out.append(s in error.args)",
    "$body\nif n == 3:\n    raise RuntimeError(s)",
    "$body\nif n == 1:\n    return x, out",
    "$body\ntorch._dynamo.graph_break()\n$body",
    "with contextlib.suppress(KeyError, IndexError, AttributeError):\n    $body",
    "with torch.no_grad():\n    $body",
    "with torch.autocast('cpu'):\n    $body",
    "with Scope(trail):\n    $body",
    "with scope(trail, s):\n    $body",
    "with contextlib.ExitStack() as stack:\n    stack.callback(trail.append, n)\n    $body",
    "def inner():\n    $scope\n    $body\ninner()",
    "def inner():\n    $scope\n    $body\n[inner() for _ in range(2)]",
    "def steps():\n    $scope\n    $body\n    yield 1\n    $body\n    yield 2\nout.extend(steps())",
    "def steps():\n    $scope\n    $body\n    yield 1\n    $body\nout.append(next(steps()))",
    "class Local:\n    def run(self):\n        $scope\n        $body\nLocal().run()",
    "def inner():\n    $scope\n    $body\nScope(trail).run(inner)",
)

SURROUNDINGS = """
class Box:
    pass
class Scope:
    def __init__(self, trail):
        self.trail = trail
    def __enter__(self):
        self.trail.append('enter')
    def __exit__(self, kind, error, traceback):
        self.trail.append(kind and kind.__name__)
        return kind is KeyError
    def run(self, function):
        with self:
            function()
@contextlib.contextmanager
def scope(trail, name):
    trail.append(name)
    try:
        yield
    finally:
        trail.append('exit')
box, net, table, trail = Box(), torch.nn.Module(), {}, []
config = types.ModuleType('config')"""
