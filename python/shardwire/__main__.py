"""The `shardwire` command, which is a program of its own inside the package."""

import os
import signal
import sys
from pathlib import Path

from shardwire import _native


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(_native.__file__).parent / "bin" / "shardwire"
    os.execv(program, ["shardwire", *sys.argv[1:]])


if __name__ == "__main__":
    main()
