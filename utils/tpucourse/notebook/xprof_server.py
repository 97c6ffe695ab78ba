"""Run XProf's own server until standard input closes, so that it cannot outlive a kernel.

This is a script: it imports nothing from tpumem.
"""

import os
import sys
import threading
from importlib import import_module


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(import_module("xprof.server").main())
