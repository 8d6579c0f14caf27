"""Starts a program where `python PROGRAM` will not do: a console script, or any program in a Python
that runs nothing of ours at start-up. It is given the kind of program, its name and its arguments.
"""

import runpy
import sys
from importlib.metadata import entry_points

from firesteel.launch.adapt import take_effect

SCRIPT, MODULE, CONSOLE_SCRIPT = "script", "module", "console_scripts"
# `-c` puts the working folder on the path, which only a module would have had.
_START = (
    f"import sys; sys.argv[1] == {MODULE!r} or sys.path[0] or sys.path.pop(0); "
    f"from {__name__} import main; main()"
)


def arguments_for(kind: str) -> list[str]:
    """Python's own, before the program's name."""
    return ["-c", _START, kind]


def main() -> None:
    _, kind, *sys.argv = sys.argv
    name = sys.argv[0]
    take_effect()
    if kind == SCRIPT:
        runpy.run_path(name, run_name="__main__")
    elif kind == MODULE:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:  # Its own launcher may name a Python that has since moved, as a portable one does.
        sys.exit(next(iter(entry_points(group=kind, name=name))).load()())
