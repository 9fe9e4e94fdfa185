"""The little that the relay needs to know about sockets, and the bytes that it carries."""

import contextlib
import re
import socket

_JOB = re.compile(rb"job-\d{6}")
_POP = re.compile(rb"\n(b[lr]pop|brpoplpush|blmove|blmpop|bzpopm(in|ax))\r", re.IGNORECASE)


def shut(end: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(how)


def receive(end: socket.socket) -> bytes:
    try:
        return end.recv(1 << 18)
    except OSError:
        return b""


def job_name(number: int) -> str:
    return f"job-{number:06}"


def jobs_in(data: bytes) -> set[str]:
    return {name.decode() for name in _JOB.findall(data)}


def has_blocking_pop(request: bytes) -> bool:
    return _POP.search(request) is not None


def after_first_string(reply: bytes) -> bytes:
    if length := re.match(rb"\$(\d+)\r\n", reply):
        return reply[length.end() + int(length[1]) :]
    return reply


def is_requeue(request: bytes) -> bool:
    """Whether a Celery worker puts back a task that it has not acknowledged."""
    return all(word in request for word in (b"unacked_index", b"ZREM", b"PUSH"))


def whole_commands(data: bytes) -> int:
    """The length of the complete commands at the start of `data`."""
    whole = 0
    while (line_end := data.find(b"\r\n", whole)) >= 0:
        at = line_end + 2
        is_inline = not data.startswith(b"*", whole)
        for _ in range(0 if is_inline else int(data[whole + 1 : line_end])):
            if (line_end := data.find(b"\r\n", at)) < 0:
                return whole
            at = line_end + 2 + int(data[at + 1 : line_end]) + 2
        if at > len(data):
            break
        whole = at
    return whole


def summary(data: bytes) -> str:
    """One line for the log, without lengths and with long values cut short."""
    words = [word[:48] for word in data.split(b"\r\n") if not word.startswith((b"$", b"*"))]
    return repr(b" ".join(words)[:600])[2:-1]
