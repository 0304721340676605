"""Ctrl-C on Windows, which goes to every process of a console and cannot be sent to just one."""

import subprocess
import sys

OWN_CONSOLE = subprocess.CREATE_NO_WINDOW if sys.platform == "win32" else 0  # as Popen's `creationflags`
_PRESS = """
import sys
from ctypes import windll
windll.kernel32.FreeConsole()
assert windll.kernel32.AttachConsole(int(sys.argv[1]))
assert windll.kernel32.SetConsoleCtrlHandler(None, True)
assert windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


def press_control_c(process):
    """In the console of a process that was started with `OWN_CONSOLE`."""
    subprocess.run([sys.executable, "-c", _PRESS, str(process.pid)], check=True, timeout=60)
