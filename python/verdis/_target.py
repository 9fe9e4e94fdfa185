"""Turns redis-py's connection options into those of the Rust client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ._call_limit import Limit
from ._clock import DEFAULT_DEADLINE
from ._flow import Flow
from ._settings import Settings

# Options that the Rust client could only ignore.
_UNSUPPORTED = (
    "ssl_ca_path",
    "ssl_ciphers",
    "ssl_context",
    "ssl_include_verify_flags",
    "ssl_min_version",
    "ssl_password",
    "ssl_validate_ocsp",
    "ssl_validate_ocsp_stapled",
    "address_remap",
    "force_master_ip",
)


@dataclass(frozen=True, repr=False)
class Target:
    urls: tuple[str, ...]
    settings: Settings = field(default_factory=Settings)
    sentinel: tuple[str, tuple[str, ...]] | None = None
    timeout: float | None = None
    ca_certificate: bytes | None = None
    client_certificate: tuple[bytes, bytes] | None = None
    limit: Limit = field(default_factory=lambda: Limit(DEFAULT_DEADLINE))
    """For how long a fault is ridden out."""


def url_of(pool_class: Any, options: Mapping[str, Any], login: Sequence[Any]) -> str:
    username, password = (quote(part or "", safe="") for part in (None, *login)[-2:])
    database = int(options.get("db") or 0)
    if "path" in options:
        url = f"redis+unix://{quote(options['path'])}?db={database}"
        return url + f"&user={username}" * bool(username) + f"&pass={password}" * bool(password)
    is_tls = options.get("ssl") or any("SSL" in base.__name__ for base in pool_class.__mro__)
    host = options.get("host") or "localhost"
    place = f"{f'[{host}]' if ':' in host else host}:{options.get('port', 6379)}"
    credentials = f"{username}:{password}@" if username or password else ""
    return f"redis{'s' if is_tls else ''}://{credentials}{place}/{database}"


def login_of(options: Mapping[str, Any], is_async: bool) -> Flow[Sequence[Any]]:
    provider = options.get("credential_provider")
    if provider is None:
        return (options.get("username"), options.get("password"))
    ask = getattr(provider, "get_credentials_async", None) if is_async else None
    login: Sequence[Any] = yield (ask or provider.get_credentials)()
    return login


def unsupported(options: Mapping[str, Any], sentinels: Any) -> str | None:
    """The name of an option that is set, and that the Rust client cannot follow."""
    names = (
        name for name in _UNSUPPORTED if options.get(name) or getattr(sentinels, f"_{name}", None)
    )
    return next(names, None)


def sentinels_of(pool: Any, is_async: bool) -> Flow[tuple[str, tuple[str, ...]]]:
    """The master's name, and a URL for each Sentinel."""
    urls = []
    for client in pool.sentinel_manager.sentinels:
        own = client.connection_pool
        login = yield from login_of(own.connection_kwargs, is_async)
        urls.append(url_of(own.connection_class, own.connection_kwargs, login))
    return pool.service_name, tuple(urls)


def certificates_of(options: Mapping[str, Any]) -> tuple[bytes | None, tuple[bytes, bytes] | None]:
    """The CA's certificates, and the client's own with its key."""
    ca, certificate = options.get("ssl_ca_data") or b"", None
    ca = ca.encode() if isinstance(ca, str) else ca
    if path := options.get("ssl_ca_certs"):
        ca += b"\n" + Path(path).read_bytes()
    if path := options.get("ssl_certfile"):
        key = options.get("ssl_keyfile") or path
        certificate = (Path(path).read_bytes(), Path(key).read_bytes())
    return ca or None, certificate
