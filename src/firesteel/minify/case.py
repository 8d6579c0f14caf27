"""A graph as lines of Python, with all that is needed to run it again, and ways to make it less."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # "float32"
    device: str = "cpu"
    offset: int = 0
    requires_grad: bool = False
    symbolic: tuple[int, ...] = ()  # dimensions
    bounds: tuple[int, int] = (0, 0)  # of random integers; zero is a valid index everywhere
    stored: bool = False  # has the values that the program had, and not random ones

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if stride != expected:
                return False
            expected *= max(size, 1)
        return self.offset == 0

    @property
    def storage_length(self) -> int:
        if 0 in self.shape:
            return self.offset
        reach = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(reach) + 1


@dataclass(frozen=True)
class ScalarSpec:
    value: int | float | bool
    symbolic: bool = False


Spec = TensorSpec | ScalarSpec


@dataclass(frozen=True)
class Step:
    """One op."""

    name: str
    code: str
    uses: tuple[str, ...]
    # "tensor", "tensors" (a tuple or list), "effect" (no value) or "other"
    kind: str
    # The input that can take this step's place, where one can.
    spec: Spec | None = None
    contexts: tuple[str, ...] = ()  # the `autocast` blocks of the graph that it stands in

    @property
    def statement(self) -> str:
        line = self.code if self.kind == "effect" else f"{self.name} = {self.code}"
        return f"with {', '.join(self.contexts)}:\n    {line}" if self.contexts else line


@dataclass(frozen=True)
class BackendSpec:
    name: str  # registered, or "module:function"
    folder: str | None = None  # from which the module is imported, unless it is installed


@dataclass(frozen=True)
class Case:
    inputs: tuple[tuple[str, Spec], ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]  # those of the original graph
    backend: BackendSpec
    arguments: tuple[str, ...] = ()  # more of them for `compile`, as "mode='max-autotune'"
    settings: tuple[str, ...] = ()  # statements that set torch's global state
    contexts: tuple[str, ...] = ()  # expressions, as "torch.no_grad()"
    backward: bool = False
    compare: bool = False  # whether results that differ from eager's are a failure
    left_out: tuple[str, ...] = ()  # ops that a script cannot name

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.inputs if isinstance(spec, TensorSpec)}

    @property
    def stored(self) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.stored]

    @property
    def outputs(self) -> list[Step]:
        """The original results, and whatever would otherwise be dead code."""
        used = {name for step in self.steps if step.kind.startswith("tensor") for name in step.uses}
        # An assignment to a slice keeps alive all but the tensor that it writes to.
        used |= {name for step in self.steps if step.kind == "effect" for name in step.uses[1:]}
        return [
            step
            for step in self.steps
            if step.kind.startswith("tensor")
            and (step.name in self.results or step.name not in used)
        ]

    def keeping(self, steps: Iterable[Step]) -> "Case":
        """These steps alone. What they use of the others becomes an input wherever it can."""
        kept = {step.name for step in steps}
        needed: set[str] = set()
        for step in reversed(self.steps):
            if step.name in needed and step.spec is None:
                kept.add(step.name)
            if step.name in kept:
                needed.update(step.uses)
        cut = [(s.name, s.spec) for s in self.steps if s.name not in kept and s.spec is not None]
        return replace(
            self,
            inputs=tuple((name, spec) for name, spec in (*self.inputs, *cut) if name in needed),
            steps=tuple(step for step in self.steps if step.name in kept),
        )

    def with_tensors(self, names: Collection[str] | None, **changes: object) -> "Case":
        """Change fields of the named tensors' specs, or of all."""
        specs = {**dict(self.inputs), **{step.name: step.spec for step in self.steps}}
        return self.with_specs(
            {
                name: replace(spec, **changes)  # type: ignore[arg-type]
                for name, spec in specs.items()
                if isinstance(spec, TensorSpec) and (names is None or name in names)
            }
        )

    def with_specs(self, specs: Mapping[str, Spec]) -> "Case":
        return replace(
            self,
            inputs=tuple((name, specs.get(name, spec)) for name, spec in self.inputs),
            steps=tuple(replace(s, spec=specs.get(s.name, s.spec)) for s in self.steps),
        )
