#!/usr/bin/env python3
"""Usage: python/unasync.py [--check]

Writes the Python package's synchronous connection and client from their asyncio twins.
With --check it changes nothing, and fails if they are out of date. It needs ruff.
"""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "verdis"
TWINS = {
    "_async_connection.py": "_connection.py",
    "_async_popping.py": "_popping.py",
    "_async_client.py": "_client.py",
}
REPLACEMENTS = [
    (r"^import asyncio\n", ""),
    (r"\basync def\b", "def"),
    (r"\bawait ", ""),
    (r"\bAwaitable, ", ""),
    (r"\bAwaitable\[(\w+)\]", r"\1"),
    (r"\bredis\.asyncio\b", "redis"),
    (r"\basyncio\.sleep\b", "time.sleep"),
    (r"\._async_", "._"),
    (r"\brun_async\b", "run"),
    (r"\bAsync(Features|RedisArguments)\b", r"\1"),
    (r"_IS_ASYNC = True", "_IS_ASYNC = False"),
    # redis-py's own names differ here.
    (r"\._writer\b", "._sock"),
    (r"\.is_transaction\b", ".transaction"),
    (r"nowait=True", ""),
]


def synchronous(source: str, target: str) -> str:
    text = (PACKAGE / source).read_text()
    for pattern, replacement in REPLACEMENTS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    text = f"# python/unasync.py writes this file from {source}. Do not edit it.\n{text}"
    for step in (["check", "--select", "I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *step, "--quiet", "--no-cache"]
        text = subprocess.check_output(
            [*ruff, "--stdin-filename", PACKAGE / target], input=text, text=True
        )
    return text


for source, target in TWINS.items():
    text = synchronous(source, target)
    if "--check" not in sys.argv:
        (PACKAGE / target).write_text(text)
    elif text != (PACKAGE / target).read_text():
        sys.exit(f"{target} differs from {source}; edit that one, and run python/unasync.py")
