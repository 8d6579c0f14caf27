"""Whatever changes between two runs that share a cache, the second has eager's results.

Each program is followed by its changes. A change is an `Edit` of a file, or a statement that the
second run executes in the program's module before it compiles, with every file as it was.
"""

import functools
import os
import shutil
from contextlib import closing
from typing import NamedTuple

import pytest
from torch.testing import assert_close

from firesteel.compat.releases import Feature
from tests.cache.runs import Server
from tests.marks import needs

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class Edit(NamedTuple):
    old: str
    new: str


HEADER = """
import copy, dataclasses, enum, functools, math, os, types
import torch
import torch.nn.functional as F
from torch import nn

def sample(*shape): return torch.linspace(-1, 2, math.prod(shape)).reshape(shape)
def inputs(): return [sample(2, 4)]
"""
OTHER_FILES = {
    "helpers.py": """
OFFSET = 1
def shift(x): return x + OFFSET
def unused(x): return x - OFFSET
""",
    "site-packages/library.py": """
__version__ = "1.0"
def halve(x): return x / 2
""",
}
PROGRAMS, CHANGES = {}, {}

PROGRAMS["functions"] = """
import helpers, library

def doubled(function):
    @functools.wraps(function)
    def wrapper(x): return function(x) * 2
    return wrapper

@doubled
def decorated(x): return x + 3
def scaled(x, by=4, *, plus=5): return x * by + plus

def closure(number, function): return lambda x: function(x) * number
closed = closure(6, torch.relu)

def program(x):
    from helpers import shift
    x = x + 7 if library.__version__ == "1.0" else x
    return shift(x) + library.halve(x) + decorated(x) + scaled(x) + closed(x) + abs(x)
"""
CHANGES["functions"] = {
    "the main function": Edit("x + 7", "x + 8"),
    "a helper in another file": Edit("x + OFFSET", "x * OFFSET"),
    "a decorator": Edit("function(x) * 2", "function(x) * 3"),
    "a decorated function": Edit("x + 3", "x + 4"),
    "a default": Edit("by=4", "by=5"),
    "a keyword-only default": Edit("plus=5", "plus=6"),
    "a library's file": Edit("x / 2", "x / 4"),
    "a library's version": "library.__version__ = '2.0'",
    "a helper's global": "helpers.OFFSET = 2",
    "a function that is imported inside": "helpers.shift = helpers.unused",
    "__code__": "helpers.shift.__code__ = helpers.unused.__code__",
    "__defaults__": "scaled.__defaults__ = (5,)",
    "__kwdefaults__": "scaled.__kwdefaults__['plus'] = 6",
    "a closure's value": "closed = closure(7, torch.relu)",
    "a closure's function": "closed = closure(6, torch.tanh)",
    "what a decorator wraps": "decorated.__closure__[0].cell_contents = scaled",
    "a global that hides a builtin": "abs = torch.neg",
}

PROGRAMS["globals"] = """
class Mode(enum.Enum):
    ADD, SKIP = 1, 2

NUMBER, LIST, DICT, MODE, TENSOR = 2, [3, 4], {"a": 5, "b": 6}, Mode.ADD, sample(4)
MISSING = object()
OPTION = MISSING

def first(x): return x.sin()
def second(x): return x.cos()

def program(x):
    x = first(x) * NUMBER + TENSOR
    for number in [*LIST, *DICT.values()]:
        x = x / 2 + number
    return x + (MODE is Mode.ADD) + (OPTION is MISSING) + math.sqrt(4)
"""
CHANGES["globals"] = {
    "a number": "NUMBER = 3",
    "a function": "first = second",
    "a list's item": "LIST[1] = 5",
    "a list's length": "LIST.append(5)",
    "a dict's value": "DICT['a'] = 6",
    "a dict's order": "DICT['a'] = DICT.pop('a')",
    "an enum's member": "MODE = Mode.SKIP",
    "a tensor's values": "TENSOR += 1",
    "a sentinel": "OPTION = object()",
    "a function of the standard library": "math.sqrt = math.log",
}

PROGRAMS["objects"] = """
class Base:
    def apply(self, x): return x + 1

class Other(Base):
    def apply(self, x): return x - 1

class Plain(Base):
    number, numbers = 2, [3, 4]
    @property
    def gain(self): return 5
    @staticmethod
    def static(x): return x * 6
    @classmethod
    def shared(cls, x): return x + 7
    def apply(self, x):
        x = super().apply(x) * self.number * self.gain + self.numbers[0]
        return self.static(x) + self.shared(x) + getattr(self, "extra", 0)

plain = Plain()
def program(x): return plain.apply(x)
"""
CHANGES["objects"] = {
    "a base class behind super()": Edit("x + 1", "x + 2"),
    "a property": Edit("return 5", "return 6"),
    "a class's number": "Plain.number = 3",
    "a class's list": "Plain.numbers[0] = 4",
    "an attribute that hides the class's": "plain.number = 3",
    "an attribute that was missing": "Base.extra = 1",
    "a patched base class": "Base.apply = Other.apply",
    "another base class": "Plain.__bases__ = (Other,)",
    "a patched property": "Plain.gain = property(lambda self: 6)",
    "a patched static method": "Plain.static = staticmethod(lambda x: x)",
    "a patched class method": "Plain.shared = classmethod(lambda cls, x: x)",
}

PROGRAMS["objects made inside"] = """
class Made:
    number, numbers = 2, [3, 4]
    def __init__(self): self.offset = 5
    def apply(self, x): return x * self.number + self.numbers[0] + self.offset
    def __call__(self, x): return self.apply(x)

@dataclasses.dataclass
class Options:
    scale: int = 6

def program(x): return Made()(x) * Options().scale
"""
CHANGES["objects made inside"] = {
    "__init__": Edit("offset = 5", "offset = 6"),
    "a dataclass's default": Edit("int = 6", "int = 7"),
    "a class's number": "Made.number = 3",
    "a class's list": "Made.numbers[0] = 4",
    "a patched method": "Made.apply = lambda self, x: x + 1",
    "a patched __call__": "Made.__call__ = lambda self, x: x + 1",
    "a patched __init__": "Made.__init__ = lambda self: setattr(self, 'offset', 6)",
    "a new __setattr__": "Made.__setattr__ = lambda *_: None; Made.offset = 6",
}

PROGRAMS["held functions"] = """
LAMBDAS = [lambda x: x.sin(), lambda x: x.cos()]
CONSTANTS = [lambda x: x + 1, lambda x: x + 2]

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.builtin, self.python, self.method = torch.relu, F.relu, torch.Tensor.relu
        self.anonymous, self.constant = LAMBDAS[0], CONSTANTS[0]
        self.partial = functools.partial(F.leaky_relu, negative_slope=0.5)
        self.op = torch.ops.aten.relu.default
    def forward(self, x):
        x = self.builtin(x) + self.python(x) + self.method(x) + self.partial(x) + self.op(x)
        return self.anonymous(x) + self.constant(x)

program = Model()
"""
CHANGES["held functions"] = {
    "a builtin": "program.builtin = torch.tanh",
    "a Python function": "program.python = F.tanh",
    "a tensor's method": "program.method = torch.Tensor.tanh",
    "an ATen op": "program.op = torch.ops.aten.tanh.default",
    "a lambda of the same line": "program.anonymous = LAMBDAS[1]",
    "a lambda of the same bytecode": "program.constant = CONSTANTS[1]",
    "a partial's argument": "program.partial = functools.partial(F.leaky_relu, negative_slope=2.0)",
}

PROGRAMS["modules"] = """
def block(function):
    class Block(nn.Module):
        def forward(self, x): return function(x)
    return Block()

class Model(nn.Module):
    number, numbers = 2, [3, 4]
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), block(torch.sin))
    def finish(self, x): return x * self.number + self.numbers[0] + self.training
    def forward(self, x): return self.finish(self.layers(x))

program = Model().requires_grad_(False)
linear, norm = program.layers[:2]
"""
CHANGES["modules"] = {
    "a class's number": "Model.number = 3",
    "a class's list": "Model.numbers[0] = 4",
    "a submodule's class": "program.layers[2] = nn.Tanh()",
    "a class of the same name": "program.layers[3] = block(torch.cos)",
    "one more layer": "program.layers.append(nn.Tanh())",
    "a method of the class": "Model.finish = lambda self, x: x + 1",
    "a method of the instance": "program.finish = torch.exp",
    "forward of a submodule": "linear.forward = torch.exp",
    "forward of nn.Linear": "nn.Linear.forward = lambda self, x: x @ self.weight",
    "__call__ of nn.ReLU": "nn.ReLU.__call__ = lambda self, x: x",
    "a function of nn.functional": "F.relu = lambda x, inplace: x.tanh()",
    "a function that torch's own calls": "torch.relu = torch.tanh",
    "eval": "program.eval()",
    "eps": "norm.eps = 0.5",
    "a weight's values": "linear.weight[0] += 1",
    "a bias that is gone": "linear.bias = None",
    "a new hook": "linear.register_forward_hook(lambda m, args, y: -y)",
    "a new pre-hook": "linear.register_forward_pre_hook(lambda m, args: -args[0])",
    "a new global hook": "nn.modules.module.register_module_forward_hook(lambda m, args, y: -y)",
}

PROGRAMS["hooks"] = """
def plus(module, args, y): return y + 1
def twice(module, args, y): return y * 2
def before(module, args): return args[0] - 3

layer = nn.Tanh()
hook, _ = layer.register_forward_hook(plus), layer.register_forward_hook(twice)
pre_hook = layer.register_forward_pre_hook(before)
def program(x): return layer(x)
"""
CHANGES["hooks"] = {
    "a hook's body": Edit("y + 1", "y + 2"),
    "a hook that is gone": "hook.remove()",
    "a pre-hook that is gone": "pre_hook.remove()",
    "another hook under the same key": "layer._forward_hooks[hook.id] = twice",
    "the order of hooks": "layer._forward_hooks.move_to_end(hook.id)",
}

PROGRAMS["global hooks"] = """
def plus(module, args, y): return y + 1

layer, hook = nn.Tanh(), nn.modules.module.register_module_forward_hook(plus)
def program(x): return layer(x)
"""
CHANGES["global hooks"] = {
    "a hook that is gone": "hook.remove()",
    "a hook's code": "plus.__code__ = (lambda module, args, y: y + 2).__code__",
}

PROGRAMS["graph break"] = """
NUMBER = 2

def inner(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x * NUMBER

def program(x): return inner(x + 1) + 3
"""
CHANGES["graph break"] = {
    "code after it": Edit("x * NUMBER", "x + NUMBER"),
    "the caller's code after it": Edit("+ 3", "+ 4"),
    "a global that is read after it": "NUMBER = 3",
}

PROGRAMS["autograd function"] = """
class Scale(torch.autograd.Function):
    factor = 2
    @staticmethod
    def forward(ctx, x): return x + 3
    @staticmethod
    def backward(ctx, gradient): return gradient * Scale.factor

def inputs(): return [sample(2, 4).requires_grad_()]
def program(x): return Scale.apply(x)
"""
CHANGES["autograd function"] = {
    "forward": Edit("x + 3", "x + 4"),
    "backward": Edit("gradient * Scale", "gradient / Scale"),
    "a patched forward": "Scale.forward = staticmethod(lambda ctx, x: x + 4)",
    "a patched backward": "Scale.backward = staticmethod(lambda ctx, gradient: -gradient)",
    "a number that backward reads": "Scale.factor = 3",
}

PROGRAMS["inputs"] = """
a, b, number = sample(4, 4), sample(4, 4), 2
def inputs(): return copy.deepcopy([a, b, number])

def program(x, y, number):
    x.add_(number)
    return x * y + x.shape[0]
"""
CHANGES["inputs"] = {
    "a type": "a = a.double()",
    "a shape": "a, b = sample(3, 4), sample(3, 4)",
    "strides": "b = b.t()",
    "a number": "number = 3",
    "one tensor twice": "b = a",
    "two views of one tensor": "b = a.view(4, 4)",
}

PROGRAMS["settings"] = """
def inputs(): return [sample(2, 4).float()]

def program(x):
    flags = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return x @ x.t() + torch.ones(2) + sum(flags) + torch.backends.cudnn.benchmark
"""
CHANGES["settings"] = {
    "the default type": "torch.set_default_dtype(torch.double)",
    "grad mode": "torch.set_grad_enabled(False)",
    "autocast": "torch.autocast('cpu').__enter__()",
    "determinism": "torch.use_deterministic_algorithms(True)",
    "a flag of torch.backends": "torch.backends.cudnn.benchmark = True",
}

# Dynamo takes each of the rest for a constant. They are apart, so that one which keeps a program
# out of the cache does not hide the others.

PROGRAMS["threads"] = "def program(x): return x * torch.get_num_threads()"
CHANGES["threads"] = {"their number": "torch.set_num_threads(2)"}

PROGRAMS["precision"] = """
def program(x): return x + len(torch.get_float32_matmul_precision())
"""
CHANGES["precision"] = {"of products": "torch.set_float32_matmul_precision('medium')"}

PROGRAMS["environment"] = """
os.environ["MODEL_SCALE"] = "2"
def program(x): return x * int(os.environ["MODEL_SCALE"]) + int(os.getenv("MODEL_SHIFT", "3"))
"""
CHANGES["environment"] = {
    "a variable's value": "os.environ['MODEL_SCALE'] = '3'",
    "a variable that was not set": "os.environ['MODEL_SHIFT'] = '4'",
}

PROGRAMS["constant result"] = """
state = types.SimpleNamespace(number=2)

@torch.compiler.assume_constant_result
def constant(): return state.number + 3

def program(x): return x * constant()
"""
CHANGES["constant result"] = {
    "its body": Edit("number + 3", "number + 4"),
    "what it reads": "state.number = 3",
}

PROGRAMS["allowed in the graph"] = """
NUMBER = 2

@torch.compiler.allow_in_graph
def opaque(x): return x * NUMBER

def program(x): return opaque(x) + 1
"""
CHANGES["allowed in the graph"] = {"what it reads": "NUMBER = 3"}

PROGRAMS["distributed"] = """
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

def join(rank, size): dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
join(0, 2)
def program(x): return x * dist.get_world_size() + dist.get_rank()
"""
CHANGES["distributed"] = {
    "the rank": "dist.destroy_process_group(); join(1, 2)",
    "the world's size": "dist.destroy_process_group(); join(0, 4)",
}


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory, pytestconfig):
    """Gives a program's first run, and a second one with a change and the first one's cache."""
    root, filters = tmp_path_factory.mktemp("runs"), pytestconfig.getini("filterwarnings")

    @functools.cache
    def first_run(name):
        for path, text in {"main.py": HEADER + PROGRAMS[name], **OTHER_FILES}.items():
            (root / name / path).parent.mkdir(parents=True, exist_ok=True)
            (root / name / path).write_text(text)
        run = earlier.run(root / name)
        assert_close(run.compiled, run.eager)
        assert not run.traced_nothing
        shutil.copytree(root / name, root / "filled" / name)
        return run

    def both(name, change=""):
        first, folder = first_run(name), root / name
        shutil.rmtree(folder)
        shutil.copytree(root / "filled" / name, folder)
        if isinstance(change, Edit):
            edit(folder, *change)
            return first, later.run(folder)
        return first, later.run(folder, change)

    # Forks of one server would share its addresses and its hashes of strings, as no real runs do.
    with (
        closing(Server(root / "earlier", filters)) as earlier,
        closing(Server(root / "later", filters)) as later,
    ):
        yield both


def edit(folder, old, new):
    """The file keeps its time, as in an image or a store of packages where all times are equal."""
    (path,) = (path for path in folder.rglob("*.py") if old in path.read_text())
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("name", "what"), [(n, what) for n in CHANGES for what in CHANGES[n]])
def test_a_second_run_sees_a_change(two_runs, name, what):
    first, second = two_runs(name, CHANGES[name][what])
    assert_close(second.compiled, second.eager)
    with pytest.raises(AssertionError):
        assert_close(second.compiled, first.compiled)


# A function under `allow_in_graph` could change unseen, so its caller is traced at every start.
@needs(Feature.WARM_START)
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "allowed in the graph"])
def test_an_unchanged_second_run_traces_nothing(two_runs, name):
    first, second = two_runs(name)
    assert_close(second.compiled, first.compiled, rtol=0, atol=0)
    assert second.traced_nothing
