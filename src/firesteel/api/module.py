"""A compiled module: the user's module in every respect, except that calling it is compiled."""

import copy
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

import firesteel

PICKLE_FORMAT = 1
TORCH_PREFIX = "_orig_mod"


class CompiledModule(nn.Module):
    """Shares the original's `__dict__`, so both have the same parameters, children and hooks.

    The original is not a child, which is why no name gains a prefix.
    """

    __slots__ = ("_compile_arguments", "_orig_mod", "forward")

    _orig_mod: nn.Module
    _compile_arguments: dict[str, Any]

    def __init__(
        self, original: nn.Module, forward: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        object.__setattr__(self, "__dict__", original.__dict__)
        self._orig_mod = original
        self._compile_arguments = arguments
        self.forward = forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries look inside a compiled module only if it is an instance of torch's wrapper.

        Otherwise diffusers would save a pipeline without it. torch itself is told the truth,
        because it would also expect the wrapper's prefix in the names of parameters.
        """
        asker = str(sys._getframe(1).f_globals.get("__name__"))
        return type(self) if asker.startswith("torch.") else torch._dynamo.OptimizedModule

    @property
    def dynamo_ctx(self) -> Callable[..., Any]:
        """With this attribute of torch's wrapper, Lightning compiles `training_step`."""
        return firesteel.compile(**self._compile_arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The hooks are the original's, and run inside the compiled call.
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in CompiledModule.__slots__:
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in CompiledModule.__slots__:
            object.__setattr__(self, name, value)
        elif name == "__class__":  # `fully_shard` adds its methods to a module in this way.
            vars(object)["__class__"].__set__(self, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return dir(self._orig_mod)

    def __repr__(self) -> str:
        return f"firesteel.compile({self._orig_mod!r})"

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._orig_mod)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]  # type: ignore[index]

    def __copy__(self) -> "CompiledModule":
        return restore(PICKLE_FORMAT, copy.copy(self._orig_mod), self._compile_arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        return restore(PICKLE_FORMAT, copy.deepcopy(self._orig_mod, memo), self._compile_arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (PICKLE_FORMAT, self._orig_mod, self._compile_arguments)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Once `fully_shard` has changed our class, it must find us and not the original."""
        stand_in = self._orig_mod if type(self) is CompiledModule else self
        for name, module in self._orig_mod.named_modules(*args, **kwargs):
            yield name, stand_in if module is self._orig_mod else module

    modules = nn.Module.modules  # which asks `named_modules`

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, Mapping):
            metadata = getattr(state_dict, "_metadata", None)
            state_dict = OrderedDict(state_dict)
            _rename_keys(state_dict, "", self._orig_mod)
            if metadata is not None:
                names = [_name_in(self._orig_mod, name) for name in metadata]
                state_dict._metadata = dict(zip(names, metadata.values(), strict=True))
        return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        """A parent that is loading calls this, then goes on to the children that we share."""
        _rename_keys(state_dict, prefix, self._orig_mod)
        self._orig_mod._load_from_state_dict(state_dict, prefix, *args, **more)


def restore(version: int, *contents: Any) -> CompiledModule:
    if version > PICKLE_FORMAT:
        raise ValueError(
            f"This module was pickled in format {version}, and Firesteel {firesteel.__version__} "
            f"reads formats up to {PICKLE_FORMAT}. Upgrade Firesteel to load it."
        )
    original, arguments = contents
    if vars(original):
        return firesteel.compile(original, **arguments)
    # The original holds its own compiled form, so it is only half restored as yet.
    compiled = functools.cache(lambda: firesteel.compile(original, **arguments))
    return CompiledModule(original, lambda *args, **kwargs: compiled()(*args, **kwargs), arguments)


restore.__module__ = "firesteel.frontend.module"  # Pickles name it, so it keeps its first name.


def _rename_keys(state_dict: dict[str, Any], prefix: str, module: nn.Module) -> None:
    """A key that is there in both forms stays as it is, to be reported as unexpected."""
    for key in [key for key in state_dict if isinstance(key, str) and key.startswith(prefix)]:
        renamed = prefix + _name_in(module, key.removeprefix(prefix))
        if renamed not in state_dict:
            state_dict[renamed] = state_dict.pop(key)


def _name_in(module: nn.Module | None, name: str) -> str:
    """The name with torch's prefix only where `module` has a child wrapped by `torch.compile`."""
    parts = []
    for part in name.split("."):
        if part == TORCH_PREFIX:
            continue
        if module is not None and TORCH_PREFIX in module._modules:
            parts.append(TORCH_PREFIX)
            module = module._modules[TORCH_PREFIX]
        parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._orig_mod, name)(*args, **kwargs)
        return self if result is self._orig_mod else result

    return method


# The original may override any of these, as transformers does with `to` and `train`.
for _name in [name for name in vars(nn.Module) if not name.startswith("_")] + ["_apply"]:
    if callable(vars(nn.Module)[_name]) and _name not in vars(CompiledModule):
        setattr(CompiledModule, _name, _delegate(_name))
