"""What can be set about sessions and receipts."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Give it as `settings=` to a client, a pool, a connection or `install()`."""

    deadline: float = 10.0
    """For how many seconds a fault is ridden out."""
    receipt_prefix: str = "verdis:"
    """What the names of session keys and receipts start with."""
    allow_at_most_once: bool = False
    """Where scripts are denied, send each write bare and never again, in place of failing."""
    receipt_ttl: float = 86_400.0
    """For how many seconds a `once` id is remembered."""
    key_salt: bytes = field(default=b"", repr=False)
    """Mixed into the key ids of log records."""

    def __post_init__(self) -> None:
        if not isinstance(self.receipt_prefix, str) or not isinstance(self.key_salt, bytes):
            raise TypeError("receipt_prefix must be text, and key_salt must be bytes")
        if not isinstance(self.allow_at_most_once, bool):
            raise TypeError("allow_at_most_once must be True or False")
        if not 0 <= self.deadline <= 21_600:
            raise ValueError("the deadline must be between 0 and 21,600 seconds")
        if not 0.1 <= self.receipt_ttl <= 3650 * 86_400:
            raise ValueError("receipt_ttl must be between 0.1 seconds and 10 years")
        if "{" in self.receipt_prefix or "}" in self.receipt_prefix:
            raise ValueError("receipt_prefix must not hold braces, which would choose its slot")


def checked(settings: Settings) -> Settings:
    if not isinstance(settings, Settings):
        raise TypeError("settings must be a verdis.Settings")
    return settings
