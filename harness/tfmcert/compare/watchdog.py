"""A process that kills the programs that its parent started, once the parent is gone.

A parent that is killed cannot do so itself. It writes each program's id to this process's standard input, which the
operating system closes however the parent ends.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil


def kill_family(process: psutil.Process) -> None:
    """With its descendants, and the orphans that are left in a process group of its own."""
    family = [process]
    with suppress(psutil.Error):
        family += process.children(recursive=True)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    programs = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            programs.append(psutil.Process(int(line)))
    for program in filter(psutil.Process.is_running, programs):  # It tells an id that has been given out again.
        kill_family(program)
