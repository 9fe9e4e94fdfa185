"""rq's settings behind Sentinel, where its worker does not use `--connection-class`."""

import common

if common.SENTINELS:
    SENTINEL = {"INSTANCES": common.SENTINELS, "MASTER_NAME": common.MASTER_NAME}
    if common.WITH_VERDIS:
        import verdis

        verdis.install()
else:
    REDIS_URL = common.URL
