"""Ports, child processes, and waiting for conditions."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

HOST = "127.0.0.1"


class BrokenTrial(Exception):
    """The trial did not go as planned, so it says nothing about either client."""


def wait_for(condition: Callable[[], object], seconds: float, step: float = 0.03) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(step)
    return True


def require(condition: Callable[[], object], what: str, step: float = 0.03) -> None:
    if not wait_for(condition, 60, step):
        raise BrokenTrial(f"waited in vain for {what}")


def is_readable(descriptor: int, seconds: float) -> bool:
    # The trials together have more open files than `select` takes.
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that a server can listen on, and that nobody is given while that is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


class Process:
    """A program and its children, which can be started again. Its output goes to a log."""

    def __init__(
        self, command: Sequence[str], log: Path, env: Mapping[str, str], piped: bool = False
    ) -> None:
        self._command, self._log, self._piped = command, log, piped
        # The user's own settings, such as a server's URL, must not reach the applications.
        self._env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", **env}
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.child = subprocess.Popen(
                self._command,
                cwd=self._log.parent,
                env=self._env,
                stdin=subprocess.PIPE if self._piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if self._piped else log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        # It is not reaped here, so that its id stays ours until `kill` has ended its children.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self.child.pid, flags) is not None

    def kill(self) -> None:
        if self.child.returncode is None:
            with self.child:
                os.killpg(self.child.pid, signal.SIGKILL)

    def restart(self) -> None:
        self.kill()
        self.start()
