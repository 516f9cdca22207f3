"""Carrying a user's comments over to a YAML file that we write again."""

import itertools
import re
from collections.abc import Iterator

import yaml

_KEY = re.compile(r"[\w.]+:(?=\s|$)")

Place = tuple[str, ...]


def with_comments_of(old_text: str, new_text: str, own_header: re.Pattern[str]) -> str:
    """Return `new_text` with the comments of `old_text`, each at the key that it stood at.

    Lines of the old header that match `own_header` are ours, and go. A comment whose key is gone
    moves to the end.
    """
    old_header, old_body = _split(old_text)
    new_header, new_body = _split(new_text)
    above: dict[Place, list[str]] = {}
    beside: dict[Place, str] = {}
    waiting: list[str] = []
    for line, place in _placed(old_body):
        if place is None:
            waiting += [line] if line.strip() else []
            continue
        above.setdefault(place, []).extend(waiting)
        waiting = []
        if comment := _comment_in(line):
            beside[place] = comment
    lines = [*new_header, *(x for x in old_header if x.strip() and not own_header.match(x))]
    for line, place in _placed(new_body):
        lines += [*above.pop(place or (), ()), line + beside.pop(place or (), "")]
    lines += [*itertools.chain(*above.values()), *map(str.strip, beside.values()), *waiting]
    return "".join(f"{line}\n" for line in lines)


def _comment_in(line: str) -> str:
    """Return the comment that ends a line, with the spaces before it."""
    if " #" not in line:
        return ""
    try:
        marks = [(token.start_mark, token.end_mark) for token in yaml.scan(line)]
    except yaml.YAMLError:  # part of a value that spans lines
        return ""
    ends = [end.index for start, end in marks if start and end and end.index > start.index]
    return line[ends[-1] :].rstrip()


def _is_comment(line: str) -> bool:
    return line.strip()[:1] in ("", "#") or line.rstrip() == "---"


def _split(text: str) -> tuple[list[str], list[str]]:
    lines = text.removesuffix("\n").split("\n")
    header = list(itertools.takewhile(_is_comment, lines))
    return [line for line in header if line.rstrip() != "---"], lines[len(header) :]


def _placed(lines: list[str]) -> Iterator[tuple[str, Place | None]]:
    """Yield each line with the keys that lead to it. An item of a list is known by its text."""
    parents: list[tuple[float, str]] = []
    for line in lines:
        if _is_comment(line):
            yield line, None
            continue
        text = line.lstrip()
        indent = len(line) - len(text) + 0.5 * text.startswith("- ")
        key = _KEY.match(text)
        parents = [parent for parent in parents if parent[0] < indent]
        parents.append((indent, key[0] if key else text.partition(" #")[0].rstrip()))
        yield line, tuple(name for _, name in parents)
