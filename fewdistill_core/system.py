"""What differs between operating systems."""

import os
import shlex
import subprocess
import sys


def usable_cores() -> int:
    """A cluster's job may use only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def for_shell(*words: object) -> str:
    """To be pasted into this system's. cmd.exe would keep single quotes."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)([*map(str, words)])
