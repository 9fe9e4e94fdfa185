"""Three real Sentinels."""

import contextlib
from pathlib import Path
from typing import Any

import redis
from peers import PEER_HOST
from processes import HOST, BrokenTrial, Process, require, reserved_port, wait_for
from servers import answers

MASTER_NAME = "jobs"
# Longer than Verdis waits for a replica, so it has to decide before the Sentinels have.
_DOWN_AFTER_MILLISECONDS = 1500
# A slower election would outlast the clients' patience by the machine's fault.
_LONGEST_ELECTION = 7


class Sentinels:
    def __init__(
        self, program: Path, folder: Path, master: int, replica: int, cleanup: contextlib.ExitStack
    ) -> None:
        folder.mkdir()
        self.ports = [cleanup.enter_context(reserved_port()) for _ in range(3)]
        self._replica = replica
        self._clients: list[Any] = []
        for port in self.ports:
            config = folder / f"{port}.conf"
            config.write_text(self._config(port, master))
            process = Process([str(program), str(config), "--sentinel"], folder / f"{port}.log", {})
            cleanup.callback(process.kill)
            client = redis.Redis.from_url(f"redis://{HOST}:{port}", socket_timeout=60, protocol=2)
            self._clients.append(cleanup.enter_context(client))
        require(lambda: all(map(self._is_ready, self._clients)), "the Sentinels")

    def _config(self, port: int, master: int) -> str:
        # The others vote but never stand, since a split vote would delay the election by chance.
        quorum = 2 if port == self.ports[0] else len(self.ports) + 1
        lines = [
            f"port {port}",
            f"bind {HOST}",
            f"bind-source-addr {PEER_HOST}",
            f"sentinel announce-ip {HOST}",
            f"sentinel myid {port:040}",
            f"sentinel monitor {MASTER_NAME} {HOST} {master} {quorum}",
            f"sentinel known-replica {MASTER_NAME} {HOST} {self._replica}",
        ]
        lines += [
            f"sentinel known-sentinel {MASTER_NAME} {HOST} {other} {other:040}"
            for other in self.ports
            if other != port
        ]
        return "\n".join(lines) + "\n"

    @staticmethod
    def _is_ready(client: Any) -> bool:
        if not answers(client):
            return False
        replicas = client.sentinel_slaves(MASTER_NAME)
        return any(replica["master-link-status"] == "ok" for replica in replicas)

    def expect_failure(self) -> None:
        """Until now they allow 30 s of silence, so that a busy machine starts no election."""
        for client in self._clients:
            # A replica whose last INFO is 5 s old is not promoted, and the usual period is 10 s.
            client.execute_command("SENTINEL", "DEBUG", "info-period", 1000)
            client.sentinel_set(MASTER_NAME, "down-after-milliseconds", _DOWN_AFTER_MILLISECONDS)

    def await_election(self) -> None:
        def names_replica(client: Any) -> bool:
            address = client.execute_command("SENTINEL", "get-master-addr-by-name", MASTER_NAME)
            return int(address[1]) == self._replica

        if not wait_for(lambda: all(map(names_replica, self._clients)), _LONGEST_ELECTION, 0.1):
            raise BrokenTrial(f"there was no new master after {_LONGEST_ELECTION} s")
