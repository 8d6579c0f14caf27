"""Hatchling, also in an embedded Python.

pip installs a build's requirements apart, and points to them by a `sitecustomize` on PYTHONPATH. A
Python with a `._pth` file, such as that of ComfyUI's portable build, ignores that variable.
"""

import os
import runpy
import sys

if sys.flags.ignore_environment:
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        if os.path.exists(from_pip := os.path.join(folder, "sitecustomize.py")):
            runpy.run_path(from_pip)

from hatchling.build import *  # noqa: F403
