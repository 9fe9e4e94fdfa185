"""What `doctor` reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check on one server, with the fields of `verdis doctor --json`."""

    server: str
    check: str
    status: Literal["holds", "advice", "unknown", "fails"]
    affects: list[str]
    message: str
    fix: str | None
