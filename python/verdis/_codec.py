"""Packs commands and parses replies as a redis-py connection would."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Callable
from typing import Any

from redis._parsers import Encoder

from . import _core
from ._errors import ReplyLost, ReplyNotKept
from ._version import REDIS_PY

# Until redis-py 5.1 its parser made the sets, except with hiredis 3.
_MAKES_SETS = REDIS_PY < (5, 1) and getattr(sys.modules.get("hiredis"), "__version__", "") < "3"


def make_codec(encoder: Any, parse_error: Callable[[str], Exception]) -> _core.Codec:
    def make_error(line: str, verdict: str | None) -> Exception:
        """`verdict` is set if a session wrote the line in place of a reply."""
        if verdict in ("ran", "lost"):
            kind = ReplyNotKept if verdict == "ran" else ReplyLost
            return kind(line.partition(" ")[2], "reply_not_kept")
        error = parse_error(line)
        if verdict is not None:
            vars(error)["_verdict"] = verdict
        return error

    is_plain = type(encoder) is Encoder and codecs.lookup(encoder.encoding).name == "utf-8"
    decoding = (encoder.encoding, encoder.encoding_errors) if encoder.decode_responses else None
    return _core.Codec(encoder.encode, is_plain, decoding, make_error, _MAKES_SETS)
