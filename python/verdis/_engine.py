"""Sets up the Rust client, which does receipts, audit trails, transactions and replays.

It has connections of its own, to the server that a redis-py client talks to.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import redis
from redis._parsers import BaseParser

from . import _core
from ._flow import Flow, Task
from ._report import Command, Dialect, Report, pack, to_report
from ._session import INTERRUPTED, log, make_codec
from ._settings import Settings
from ._version import REDIS_PY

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


@functools.lru_cache(maxsize=32)
def _engine(target: Target, process: int) -> _core.Engine:
    return _core.Engine(target)


@functools.cache
def _callbacks(protocol: int, is_legacy: bool) -> Mapping[str, Any]:
    options: dict[str, Any] = {} if is_legacy else {"legacy_responses": False}
    return redis.Redis(protocol=protocol, **options).response_callbacks


def _url(pool_class: Any, options: Mapping[str, Any], login: Sequence[Any]) -> str:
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


def _login(options: Mapping[str, Any], is_async: bool) -> Flow[Sequence[Any]]:
    provider = options.get("credential_provider")
    if provider is None:
        return (options.get("username"), options.get("password"))
    ask = getattr(provider, "get_credentials_async", None) if is_async else None
    login: Sequence[Any] = yield (ask or provider.get_credentials)()
    return login


@dataclass(frozen=True)
class Source:
    """How a redis-py client connects."""

    connection_class: Any
    options: Mapping[str, Any]
    encoder: Any
    callbacks: Mapping[str, Any]
    is_async: bool
    nodes: Sequence[tuple[str, int]] = ()
    sentinel_pool: Any = None

    @classmethod
    def of_pool(cls, client: Any, is_async: bool) -> Source:
        pool = client.connection_pool
        sentinel_pool = pool if hasattr(pool, "sentinel_manager") else None
        parts = (pool.get_encoder(), client.response_callbacks, is_async)
        options = pool.connection_kwargs
        # After a SELECT, this is where the client's next command would go.
        idle = getattr(pool, "_available_connections", [])[-1:]
        for connection in [client.connection] if client.connection else idle:
            if (talk := getattr(connection, "_talk", None)) is not None and talk.setup:
                options = {**options, "db": talk.database}
        return cls(pool.connection_class, options, *parts, (), sentinel_pool)

    @property
    def settings(self) -> Settings:
        settings: Settings = self.options.get("settings") or self.connection_class.settings
        return settings

    @functools.cached_property
    def codec(self) -> _core.Codec:
        return make_codec(self.encoder, BaseParser.parse_error)

    def dialect(self, protocol: int = 2) -> Dialect:
        """The client's own callbacks if they are for this protocol, and else redis-py's."""
        default = 3 if REDIS_PY >= (8,) else 2
        is_own = int(self.options.get("protocol") or default) == protocol
        if is_own and self.callbacks:
            return Dialect(self.codec, self.callbacks)
        return Dialect(self.codec, _callbacks(protocol, self.options.get("legacy_responses", True)))

    def engine(self) -> Flow[_core.Engine]:
        options = self.options
        sentinels = getattr(self.sentinel_pool, "sentinel_manager", None)
        for name in _UNSUPPORTED:
            if options.get(name) or getattr(sentinels, f"_{name}", None):
                raise ValueError(f"once, actor, transact and replay cannot connect with {name}")
        login = yield from _login(options, self.is_async)
        places = [{"host": host, "port": port} for host, port in self.nodes] or [{}]
        urls = tuple(_url(self.connection_class, {**options, **place}, login) for place in places)
        sentinel = None
        if sentinels is not None:
            pools = [client.connection_pool for client in sentinels.sentinels]
            addresses = []
            for pool in pools:
                own_login = yield from _login(pool.connection_kwargs, self.is_async)
                addresses.append(_url(pool.connection_class, pool.connection_kwargs, own_login))
            sentinel = (self.sentinel_pool.service_name, tuple(addresses))
        ca, certificate = options.get("ssl_ca_data") or b"", None
        ca = ca.encode() if isinstance(ca, str) else ca
        if path := options.get("ssl_ca_certs"):
            ca += b"\n" + Path(path).read_bytes()
        if path := options.get("ssl_certfile"):
            certificate = (
                Path(path).read_bytes(),
                Path(options.get("ssl_keyfile") or path).read_bytes(),
            )
        target = Target(
            urls, self.settings, sentinel, options.get("socket_timeout"), ca or None, certificate
        )
        return _engine(target, os.getpid())

    def run(
        self, commands: Sequence[Command], is_atomic: bool, once: str | None, actor: str | None
    ) -> Flow[Report]:
        packed = pack(self.codec, commands)
        engine = yield from self.engine()
        with Task(engine.run(packed, is_atomic, once, actor)) as task:
            try:
                _, data = yield task
            except BaseException:
                log.warning(INTERRUPTED)
                raise
        return to_report(data, commands, self.dialect())
