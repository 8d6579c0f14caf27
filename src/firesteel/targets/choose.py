"""The target for each kind of device. Ops on any other kind stay library calls."""

import torch

from firesteel.targets.cpu.target import CpuTarget
from firesteel.targets.cuda.target import CudaTarget
from firesteel.targets.target import Target

TARGETS: dict[str, type[Target]] = {"cpu": CpuTarget}
if not torch.version.hip:  # torch calls AMD's GPUs "cuda" too
    TARGETS["cuda"] = CudaTarget

_OTHER_DEVICES = {"cuda": "AMD's GPUs", "mps": "Apple's GPUs", "xpu": "Intel's GPUs"}


def name_of_other_device(kind: str) -> str:
    return _OTHER_DEVICES.get(kind, f"the device {kind!r}")
