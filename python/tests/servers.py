"""Real servers on free ports."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import redis

PROGRAM = os.environ.get("VERDIS_TEST_SERVER") or shutil.which("redis-server")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except redis.RedisError:
            pass
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, *options, config="", is_node=False):
        self.folder = tempfile.mkdtemp(prefix="verdis-")
        self.port = free_port()
        # A cluster node also listens 10,000 ports higher.
        while is_node and self.port > 55_000:
            self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.socket = f"{self.folder}/socket"
        with open(f"{self.folder}/config", "w") as file:
            file.write(f"port {self.port}\nbind 127.0.0.1\nunixsocket {self.socket}\n{config}")
        self.options = options
        self.plain = redis.Redis.from_url(self.url, protocol=2)
        self.start()

    def start(self):
        command = [PROGRAM, f"{self.folder}/config", *self.options]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(self.plain.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.plain.close()
        shutil.rmtree(self.folder)
