"""The Redis servers of one trial: a master, and a replica if there is to be a failover."""

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path

import redis
from peers import PEER_HOST
from processes import HOST, Process, require, reserved_port


def answers(client: redis.Redis) -> bool:
    try:
        return bool(client.ping())
    except redis.ConnectionError:
        return False


class Server:
    def __init__(
        self,
        program: Path,
        folder: Path,
        cleanup: contextlib.ExitStack,
        options: Sequence[str] = (),
    ) -> None:
        folder.mkdir()
        self._folder = folder
        self.port = cleanup.enter_context(reserved_port())
        command = [str(program), "--bind", HOST, "--port", str(self.port), "--save", ""]
        # The file is written before each reply even without fsync, and only the process dies.
        command += ["--appendonly", "yes", "--appendfsync", "no", "--repl-diskless-sync-delay", "0"]
        command += ["--bind-source-addr", PEER_HOST, *options]
        self._process = Process(command, folder / "server.log", {})
        cleanup.callback(self._process.kill)
        # This client goes past the relay, and outwaits a stall.
        self.client = cleanup.enter_context(
            redis.Redis.from_url(f"redis://{HOST}:{self.port}", socket_timeout=60, protocol=2)
        )
        require(lambda: answers(self.client), "the server")

    def _replication(self, field: str) -> str:
        return str(self.client.info("replication").get(field))

    def has_blocked_client(self) -> bool:
        return bool(self.client.info("clients")["blocked_clients"])

    def finish_requests(self) -> None:
        """Returns once all that was sent to the server so far has run and has been answered."""
        # The first may share a turn of the server's loop with those requests.
        self.client.ping()
        self.client.ping()

    def freeze(self) -> None:
        os.kill(self._process.child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.child.pid, os.WSTOPPED)

    def thaw(self) -> None:
        os.kill(self._process.child.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()

    def erase(self) -> None:
        shutil.rmtree(self._folder / "appendonlydir")

    def start(self) -> None:
        self._process.start()
        require(lambda: answers(self.client) and self.takes_keys(), "the server")

    def takes_keys(self) -> bool:
        """A Cluster's node does not for its first two seconds, nor before it knows the others."""
        if not self.client.info("cluster")["cluster_enabled"]:
            return True
        return b"cluster_state:ok" in self.client.execute_command("CLUSTER", "INFO")

    def is_replica(self) -> bool:
        try:
            return self._replication("role") == "slave"
        except redis.ConnectionError:  # A Sentinel that demotes a master drops its clients.
            return False

    def announce(self, port: int) -> None:
        self.client.config_set("replica-announce-ip", HOST, "replica-announce-port", port)

    def follow(self, port: int) -> None:
        self.client.replicaof(HOST, str(port))

    def catch_up(self, master: "Server") -> None:
        offset = int(master._replication("master_repl_offset"))
        require(lambda: self._replication("master_link_status") == "up", "the replica's link")
        require(
            lambda: int(self._replication("master_repl_offset")) >= offset, "the replica", 0.002
        )

    def promote(self) -> None:
        self.client.replicaof("NO", "ONE")
