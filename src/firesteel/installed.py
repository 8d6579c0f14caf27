"""Tells an installed package's files from the user's own, by a path from any system.

An editable install counts as the user's: its files lie where they are worked on.
"""

import re

_PACKAGES = re.compile(r"(?<![\w-])(?:site|dist)-packages[\\/]")


def is_installed(file: str | None) -> bool:
    return bool(_PACKAGES.search(file or ""))


def without_packages_folder(file: str) -> str:
    return _PACKAGES.split(file)[-1]


def package_of(file: str | None) -> str | None:
    return (
        re.split(r"\W", without_packages_folder(file))[0] if file and is_installed(file) else None
    )
