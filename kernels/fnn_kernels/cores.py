"""How many cores this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files that hold a quota and its period, in each version of Linux's control groups.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """The cores that the process may run on, or its container's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    """The limit of each control group that holds the process, in whole cores."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            for level in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                    files = (_GROUPS / controller / level / n for n in _QUOTA_FILES[controller])
                    quota, period = map(int, " ".join(map(Path.read_text, files)).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
