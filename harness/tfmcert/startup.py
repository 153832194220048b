"""Starting a process quickly. Collecting garbage among the objects that imports make takes nearly half their time."""

import gc
import sys
from importlib import import_module


def preload(*modules: str) -> None:
    """Only for a process of our own: whatever exists afterwards is never collected, so a fork need not copy it."""
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    preload(sys.argv[1])
    sys.modules[sys.argv[1]].main(*sys.argv[2:])
