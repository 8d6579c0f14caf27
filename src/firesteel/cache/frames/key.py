"""A frame's key: its code, and all else that decides how it is traced and that no path leads to."""

from typing import Any

import torch
from torch._dynamo.utils import _get_error_on_graph_break
from torch.nn.parallel import DistributedDataParallel

from firesteel.cache.frames.description import by_name, code_digest, hidden_builtins
from firesteel.cache.store import make_key
from firesteel.cache.surroundings import process_groups, versions
from firesteel.capture.observer import models_in

# They differ from run to run, and change nothing in what is traced.
_IDLE_SETTINGS = ("debug_dir_root", "base_dir", "log_file_name", "job_id")


def frame_key(frame: Any, fullgraph: bool) -> str:
    parallel = DistributedDataParallel._get_active_ddp_module()
    configs: Any = torch._dynamo.config, torch.compiler.config
    settings = {name: value for each in configs for name, value in each.get_config_copy().items()}
    return make_key(
        code=(frame.f_globals.get("__name__"), frame.f_code.co_name, code_digest(frame.f_code)),
        hidden=hidden_builtins(frame.f_code, frame.f_globals),
        # Many models begin in one decorator's frame. Each is to have its own variants and sizes.
        models=[_outline(model) for model in models_in(frame)],
        breaks=(fullgraph, _get_error_on_graph_break()),
        settings=by_name({k: v for k, v in settings.items() if k not in _IDLE_SETTINGS}),
        state=torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        saving_hooks=by_name(torch._C._autograd._top_saved_tensors_default_hooks(True)),
        buckets=parallel and parallel.bucket_bytes_cap,
        groups=process_groups(),
        versions=versions(),
    )


def _outline(model: torch.nn.Module) -> str:
    weights = torch.nn.Module.parameters(model) if "_parameters" in vars(model) else ()
    with torch._C.DisableTorchFunction():
        return f"{type(model).__qualname__} {[weight.numel() for weight in weights]}"
