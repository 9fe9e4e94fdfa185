"""The `verdis` command."""

import signal
import sys

from . import _core


def main() -> int:
    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.run_command_line(["verdis", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
