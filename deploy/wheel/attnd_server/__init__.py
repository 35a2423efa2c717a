"""The commands attnd and attnctl. The programs lie in bin/, where attnd.serve() also looks."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def attnd() -> NoReturn:
    _become("attnd")


def attnctl() -> NoReturn:
    _become("attnctl")


def _become(name: str) -> NoReturn:
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / name, [name, *sys.argv[1:]])
