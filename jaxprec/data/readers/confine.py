"""Keeping the reading of someone's folder inside that folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxprec.errors import InputError


def confine(folder: Path, names: Iterable[str], also: Iterable[Path] = ()) -> None:
    """Refuse these entries, and anything below them, if reading one would leave `folder`.

    Links may lead into the folders `also`. An entry that is absent is no fault here.
    """
    roots = [folder.resolve(), *also]
    waiting, seen = [folder / name for name in names], set()
    while waiting:
        path = waiting.pop()
        target = Path(os.path.realpath(path))
        if not any(target.is_relative_to(root) for root in roots):
            raise InputError(
                f"{path} leads to {target}, and nothing outside {folder} is read. "
                "If you trust it, put the real thing in the link's place."
            )
        if target in seen:
            continue
        seen.add(target)
        if os.path.isdir(target):
            # `walk` does not mind that a running job has just removed the folder.
            _, folders, files = next(os.walk(target), ("", [], []))
            waiting += [path / name for name in folders + files]
        elif not os.path.isfile(target) and os.path.exists(target):
            raise InputError(f"{path} is a pipe or a device, not a file. Remove it.")
