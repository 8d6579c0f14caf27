"""A recorder for the CPU, so that all that is not a GPU's own is tested without one."""

import struct
from contextlib import nullcontext

import torch

from firesteel.compat import private
from firesteel.lowering.dropout import draws_numbers
from firesteel.runtime.replay import intake
from firesteel.targets.commands import Arguments, Command, Late, Relocation, Template
from firesteel.targets.cpu.target import CpuTarget
from firesteel.targets.cuda.graphs.calls import call, viewed
from firesteel.targets.cuda.graphs.recordable import is_recordable

CPU = torch.device("cpu")


def install(patch):
    # The CPU's allocator aligns less than a GPU's, and each residue would get its own recording.
    patch.setattr(intake, "LIBRARY_ALIGNMENT", 16)
    patch.setattr(CpuTarget, "recorder", lambda target: StandIn())


class StandIn:
    """A command's kernel is a Python function of its packed arguments."""

    def takes(self, op, args, kwargs):
        is_attention = "attention_for_cpu" in str(op)
        is_known = is_attention or is_recordable(op, args, kwargs)
        return is_known and not draws_numbers(op, args, kwargs)

    def context(self):
        return None if private.count_dispatch_modes() else "cpu"

    def lease(self):
        return lambda: self

    def templates(self, signatures):
        return list(map(_template, signatures))

    def commands(self, launch, members):
        (member,), layout = members, launch.argument_format
        late = [(word, each) for word, each in enumerate(member) if isinstance(each, Late)]
        packed = struct.pack(layout, *(0 if isinstance(a, Late) else a for a in member))
        relocations = [Relocation(word, each.slot, each.offset) for word, each in late]
        return [Command(lambda p: launch(*struct.unpack(layout, p)), packed, relocations)]

    def replay(self, commands):
        def run(slots, kernels=()):
            arguments = Arguments(commands)
            arguments.fill(slots)
            for command, start in zip(commands, arguments.starts, strict=True):
                command.kernel(arguments.words[start:][: len(command.arguments) // 8].tobytes())

        return run

    def steady_addresses(self):
        return nullcontext()

    def release(self):
        pass


def _template(signature):
    tensors, count = [*signature.operands, *signature.results.values()], len(signature.operands)

    def kernel(packed):
        addresses = struct.unpack(f"{len(tensors)}Q", packed)
        given = [
            viewed(private.tensor_at(address, each.span, CPU), each)
            for address, each in zip(addresses, tensors, strict=True)
        ]
        for target, result in zip(given[count:], call(signature, given[:count], CPU), strict=True):
            target.copy_(result)

    relocations = [Relocation(word, word, 0) for word in range(len(tensors))]
    return Template([Command(kernel, bytes(8 * len(tensors)), relocations)])
