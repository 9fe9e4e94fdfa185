"""`redis.cluster` with writes that apply once."""

from redis.cluster import ClusterNode

from ._cluster import ClusterPipeline, RedisCluster

__all__ = ["ClusterNode", "ClusterPipeline", "RedisCluster"]
