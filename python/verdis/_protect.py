"""Gives sessions to connection classes and pools that other code has chosen."""

from __future__ import annotations

import functools
import gc
import importlib
import warnings
from typing import Any

import redis.asyncio.connection
import redis.connection
from redis.asyncio.lock import Lock as AsyncLock
from redis.commands import core
from redis.lock import Lock

from . import _async_connection, _cluster_guard, _connection, _core, _fake
from ._errors import UnprotectedWarning
from ._scripts import learn_source
from ._session import Session
from ._settings import Settings, checked

_SYNC, _ASYNC = redis.connection.AbstractConnection, redis.asyncio.connection.AbstractConnection
_OWN = {
    own.__bases__[1]: own
    for module in (_connection, _async_connection)
    for own in module.Protected.__subclasses__()
}

# A script runs once only if its source is known, and locks name theirs by SHA-1.
for _lock in (Lock, AsyncLock):
    for _source in (_lock.LUA_RELEASE_SCRIPT, _lock.LUA_EXTEND_SCRIPT, _lock.LUA_REACQUIRE_SCRIPT):
        _core.learn_script(_source.encode())


def learn(script: Any) -> None:
    learn_source(script)
    _fake.learn_script(script)


def _can_protect(stock: Any) -> bool:
    """A class that reads replies in its own way may have no socket to take over."""
    is_connection = isinstance(stock, type) and issubclass(stock, (_SYNC, _ASYNC))
    return is_connection and stock.read_response.__module__.startswith("redis.")


@functools.lru_cache(maxsize=256)
def protected(stock: Any, settings: Settings | None = None, remap: Any = None) -> Any:
    """The class that is like `stock`, with a session."""
    if isinstance(stock, type) and issubclass(stock, Session):
        own = stock
    elif stock in _OWN:
        own = _OWN[stock]
    elif _can_protect(stock):
        mixin = _connection.Protected if issubclass(stock, _SYNC) else _async_connection.Protected
        own = type(stock.__name__, (mixin, stock), {})
    else:
        raise ValueError(f"{stock!r} reads replies in its own way, so it cannot have a session")
    if settings is None and remap is None:
        return own
    choices = {
        "settings": checked(settings or own.settings),
        "_remap": remap and staticmethod(remap),
    }
    return type(own.__name__, (own,), choices)


def adopt(pool: Any, settings: Settings | None = None) -> Any:
    """Has a pool make connections with sessions from now on."""
    lists = ("_available_connections", "_in_use_connections", "_connections")
    kinds = {type(made) for name in lists for made in list(getattr(pool, name, ()))}
    if not all(issubclass(kind, Session) or _fake.is_fake(kind) for kind in kinds):
        raise ValueError(
            "this pool already has connections without a session; "
            "make it a verdis.ConnectionPool, or hand it over before its first use"
        )
    if getattr(pool, "cache", None) is not None:
        raise ValueError("client-side caching cannot be used with Verdis")
    if _fake.is_fake(pool.connection_class):
        # Its connections take no `settings`.
        own = pool.connection_kwargs.pop("settings", getattr(pool, "_fake_settings", None))
        settings = own if settings is None else settings
        pool._fake_settings = None if settings is None else checked(settings)
        return pool
    pool.connection_class = protected(pool.connection_class)
    if settings is not None:
        pool.connection_kwargs["settings"] = checked(settings)
    return pool


class AdoptsPool:
    """Adopts a client's pool when it is set, since a client can connect while it is being made.

    It has no `__get__`, so reading the attribute costs nothing.
    """

    def __set__(self, client: Any, pool: Any) -> None:
        vars(client)["connection_pool"] = adopt(pool, vars(client).get("_settings"))


def _valkey_bases() -> list[type]:
    """valkey-py's connections, if it is installed. They share no class or error with redis-py's."""
    try:
        return [
            importlib.import_module(name).AbstractConnection
            for name in ("valkey.connection", "valkey.asyncio.connection")
        ]
    except (ImportError, AttributeError):
        return []


def _new_valkey_connection(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if not _fake.is_fake(cls):
        message = (
            "verdis.install() does not protect valkey-py, so this connection has no session; "
            "use verdis.Redis, which works with Valkey, or connect through `verdis proxy`"
        )
        warnings.warn(message, UnprotectedWarning, stacklevel=2)
    return object.__new__(cls)


_installed: list[Settings | None] = []


def install(settings: Settings | None = None) -> None:
    """Gives a session to every redis-py connection that this process makes from now on.

    Call it first thing, for libraries that build their own client, such as Celery. It warns of
    connections that are already there, since those stay as they are, and of valkey-py's.
    """
    _installed.append(None if settings is None else checked(settings))
    if len(_installed) > 1:
        return

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, Session) or _fake.is_fake(cls):
            return object.__new__(cls)
        if _can_protect(cls):
            return object.__new__(protected(cls, _installed[-1]))
        warnings.warn(f"{cls.__name__} cannot have a session", UnprotectedWarning, stacklevel=2)
        return object.__new__(cls)

    def learning(init: Any) -> Any:
        @functools.wraps(init)
        def init_and_learn(script: Any, *args: Any, **kwargs: Any) -> None:
            init(script, *args, **kwargs)
            learn(script)

        return init_and_learn

    patches: list[tuple[Any, str, Any]] = [
        (base, "__new__", staticmethod(new)) for base in (_SYNC, _ASYNC)
    ]
    valkey_bases = _valkey_bases()
    patches += [(base, "__new__", staticmethod(_new_valkey_connection)) for base in valkey_bases]
    scripts = (core.Script, core.AsyncScript)
    patches += [(script, "__init__", learning(script.__init__)) for script in scripts]
    for owner, name, value in patches:
        setattr(owner, name, value)
    _cluster_guard.guard(covers_all=True)

    # `isinstance` would wake lazy proxies, such as Django's settings.
    unprotected, bases = 0, (_SYNC, _ASYNC, *valkey_bases)
    for thing in gc.get_objects():
        ancestry = type(thing).__mro__
        if core.Script in ancestry or core.AsyncScript in ancestry:
            learn(thing)
        if any(base in ancestry for base in bases) and Session not in ancestry:
            unprotected += not _fake.is_fake(type(thing))
    if unprotected:
        message = (
            f"{unprotected} connections were made before verdis.install(), and have no session"
        )
        warnings.warn(message, UnprotectedWarning, stacklevel=2)
