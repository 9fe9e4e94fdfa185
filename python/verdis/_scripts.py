"""Finds the sources of scripts that are called by their digests."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import redis.asyncio
from redis.commands.core import AsyncScript, Script

from . import _core


def learn_callers_scripts() -> None:
    """A `Script` of redis-py sends only its digest, but it is among this call's callers."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("__call__", "execute"):
            owner = frame.f_locals.get("self")
            is_pipeline = isinstance(owner, redis.client.Pipeline | redis.asyncio.client.Pipeline)
            for script in getattr(owner, "scripts", ()) if is_pipeline else [owner]:
                if isinstance(script, Script | AsyncScript):
                    learn_source(script)
        frame = frame.f_back


def learn_source(script: Any) -> None:
    source = script.script
    _core.learn_script(source.encode() if isinstance(source, str) else bytes(source))
