"""A huey application. As a program, it is the producer."""

import common
import redis
from huey import RedisHuey  # type: ignore[import-untyped]

if common.WITH_VERDIS:
    import verdis

    verdis.install()

if common.SENTINELS:
    master = redis.Sentinel(common.SENTINELS).master_for(common.MASTER_NAME)
    huey = RedisHuey(connection_pool=master.connection_pool)
else:
    huey = RedisHuey(url=common.URL)
note = huey.task()(common.note)

if __name__ == "__main__":
    common.serve(note)
