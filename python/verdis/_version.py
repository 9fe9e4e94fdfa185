"""Which redis-py Verdis can build on.

The releases from `OLDEST` to 8.2 are known. From 8.2 on, a release is taken if it has the names
below. Without one of them, some override or guard would stop working, often in silence.
"""

import inspect
import pkgutil
import re
from typing import Any

import redis

OLDEST = (5, 0, 1)
REDIS_PY = tuple(int(number) for number in re.findall(r"\d+", redis.__version__)[:3])

# A path with `{}` stands for both `redis` and `redis.asyncio`.
# The classes and methods that Verdis imports, overrides, wraps or knows by name:
MEMBERS = {
    "redis._parsers": ("BaseParser.parse_error", "Encoder"),
    "redis.client": ("EMPTY_RESPONSE", "NEVER_DECODE"),
    "{}.client:Redis": ("_send_command_parse_response",),
    "{}.client:Pipeline": ("_execute_pipeline", "load_scripts", "raise_first_error"),
    "{}.connection:AbstractConnection": (
        "_connect",
        "connect_check_health",
        "read_response",
        "register_connect_callback",
        "send_packed_command",
    ),
    "redis.connection": ("CacheProxyConnection",),
    "{}.sentinel:SentinelManagedConnection": ("connect_to",),
    "{}.cluster:TransactionStrategy": ("_immediate_execute_command",),
    "redis.cluster": ("NodesManager.create_redis_node", "PipelineStrategy._send_cluster_commands"),
    "redis.asyncio.cluster": ("ClusterNode.execute_pipeline",),
}
# The attributes of instances that it reads or sets:
ATTRIBUTES = {
    "{}.connection:AbstractConnection": ("_parser", "_resp2_fallback", "_should_reconnect"),
    "redis.connection:AbstractConnection": ("_sock",),
    "redis.asyncio.connection:AbstractConnection": ("_reader", "_writer"),
    "{}.connection:ConnectionPool": ("_available_connections", "_in_use_connections"),
    "redis.connection:BlockingConnectionPool": ("_connections",),
    "{}.sentinel:Sentinel": ("_force_master_ip",),
    "{}.cluster:ClusterPipeline": ("_execution_strategy",),
    "redis.asyncio.cluster:ClusterPipeline": ("cluster_client",),
    "{}.cluster:AbstractStrategy": ("_command_queue",),
    "{}.cluster:TransactionStrategy": ("_retry", "_watching"),
    "{}.retry:Retry": ("_backoff", "_retries", "_supported_errors"),
    "redis.backoff:ExponentialBackoff": ("_base", "_cap"),
    "redis.backoff:DecorrelatedJitterBackoff": ("_previous_backoff",),
}


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _has_member(owner: str, name: str) -> bool:
    return _find(f"{owner}{'.' if ':' in owner else ':'}{name}") is not None


def _has_attribute(owner: str, name: str) -> bool:
    """Whether a method of the class uses it. Making an instance could take a server."""
    return any(
        name in inspect.unwrap(method).__code__.co_names
        for base in getattr(_find(owner), "__mro__", ())
        for method in vars(base).values()
        if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method))
    )


def _missing_names() -> list[str]:
    return [
        f"{owner.replace(':', '.')}.{name}"
        for table, has in ((MEMBERS, _has_member), (ATTRIBUTES, _has_attribute))
        for path, names in table.items()
        for owner in sorted({path.format("redis"), path.format("redis.asyncio")})
        for name in names
        if not has(owner, name)
    ]


if REDIS_PY < OLDEST:
    raise ImportError(f"Verdis needs redis-py 5.0.1 or later, and this is {redis.__version__}.")
if REDIS_PY >= (8, 2) and (_missing := _missing_names()):
    raise ImportError(
        f"Verdis cannot promise that writes apply once on redis-py {redis.__version__}, which lacks "
        f"{', '.join(_missing)}. Upgrade Verdis, or install 'redis<8.3'."
    )
