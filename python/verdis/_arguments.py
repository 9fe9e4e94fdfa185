"""The keyword arguments of redis-py 8.2's clients, for type checkers.

No annotation can say "those of the base class, and `settings`", so they are listed. Those that take
one of redis-py's own types are `Any`, since older releases lack many of those types.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict


class _ConnectionArguments(TypedDict, total=False):
    host: str
    port: int | str
    db: int | str
    username: str | None
    password: str | None
    credential_provider: Any
    client_name: str | None
    lib_name: str | None
    lib_version: str | None
    driver_info: Any
    protocol: int | None
    legacy_responses: bool
    encoding: str
    encoding_errors: str
    decode_responses: bool
    socket_timeout: float | None
    socket_connect_timeout: float | None
    socket_read_size: int
    socket_keepalive: bool | None
    socket_keepalive_options: Any
    retry: Any
    retry_on_error: Sequence[type[Exception]] | None
    max_connections: int | None
    health_check_interval: float
    event_dispatcher: Any
    maint_notifications_config: Any
    ssl: bool
    ssl_keyfile: str | None
    ssl_certfile: str | None
    ssl_cert_reqs: Any
    ssl_include_verify_flags: Any
    ssl_exclude_verify_flags: Any
    ssl_ca_certs: str | None
    ssl_ca_data: str | None
    ssl_check_hostname: bool
    ssl_min_version: Any
    ssl_ciphers: str | None


class _ClientArguments(_ConnectionArguments, total=False):
    connection_pool: Any
    single_connection_client: bool
    unix_socket_path: str | None
    retry_on_timeout: bool
    redis_connect_func: Any
    ssl_ca_path: str | None
    ssl_password: str | None


class RedisArguments(_ClientArguments, total=False):
    cache: Any
    cache_config: Any
    metadata_resolver: Any
    oss_cluster_maint_notifications_handler: Any
    ssl_validate_ocsp: bool
    ssl_validate_ocsp_stapled: bool
    ssl_ocsp_context: Any
    ssl_ocsp_expected_cert: str | None


class AsyncRedisArguments(_ClientArguments, total=False):
    auto_close_connection_pool: bool | None


class _RoutingArguments(TypedDict, total=False):
    startup_nodes: Any
    dynamic_startup_nodes: bool
    require_full_coverage: bool
    read_from_replicas: bool
    load_balancing_strategy: Any
    reinitialize_steps: int
    cluster_error_retry_attempts: int
    topology_refresh_min_interval: float | None
    address_remap: Callable[[tuple[str, int]], tuple[str, int]] | None
    policy_resolver: Any
    metadata_resolver: Any


class ClusterArguments(_RoutingArguments, RedisArguments, total=False):
    """redis-py's class takes any name, and drops those that it does not pass on to its nodes."""

    url: str | None
    connection_class: Any
    connection_pool_class: Any
    queue_class: Any
    nodes_flag: Any
    timeout: float | None


class AsyncClusterArguments(_RoutingArguments, _ConnectionArguments, total=False):
    path: str | None
