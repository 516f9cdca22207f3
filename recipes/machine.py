"""Reads this machine's memory limit. Planning uses it only for `gpu=cpu`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def memory_gib() -> float:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return round(min([physical, *_cgroup_limits()]) / 2**30, 2)


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits in bytes of this process's cgroup and its parents (v1 or v2)."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text(encoding="utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(name.lstrip("/"))
                groups |= {group, *group.parents}
    for group in groups:
        for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((CGROUP_ROOT / file).read_text(encoding="utf-8"))
