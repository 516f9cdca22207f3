"""The other files that a script may lead us to: those it writes, and those in its folder."""

import os
from pathlib import Path
from typing import NamedTuple

from configurator.files.reading import read_text
from configurator.shell.state import GAP, Budget


class File(NamedTuple):
    path: str
    text: str
    guessed_as: str = ""  # the end of its name, if only that was found


class Files:
    def __init__(self, script: Path, budget: Budget) -> None:
        self._script, self._budget = script.absolute(), budget
        self.written: dict[str, str] = {}  # kept in memory only

    def find(self, name: str) -> File | None:
        if name in self.written:
            return File(name, self.written[name])
        # The script may be meant to run from a folder above, or name its own through a gap.
        parts = GAP.split(name)[-1].split("/")
        tails = ["/".join(parts[n:]) for n in range(bool(GAP.search(name)), min(len(parts), 20))]
        is_exact = name.startswith("/") or ".." in parts
        folder = self._script.parent
        for tail in tails[:1] if is_exact else tails:
            self._budget.spend(10)
            guessed = tail != name
            try:
                real = Path(os.path.realpath(folder / tail))
                if not (real.is_relative_to(folder.resolve()) and real.is_file()):
                    continue
                if not (guessed and real.samefile(self._script)):
                    return File(str(folder / tail), GAP.sub("?", read_text(real)), tail * guessed)
            except (OSError, ValueError):
                continue
        return None
