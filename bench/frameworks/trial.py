"""Runs one application through one fault, on servers of its own."""

import contextlib
import math
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

import cluster
import wire
from faults import Scene, Strike
from frameworks import REPLY_STEPS, counted_visits
from plan import Case
from processes import HOST, BrokenTrial, Process, require, reserved_port, wait_for
from producer import Call, enqueue
from programs import Programs
from relay import Relay
from results import Result
from sentinels import MASTER_NAME, Sentinels
from servers import Server

# For a worker to come back after the fault. BullMQ pauses longest, for 15 s.
_RECOVERY_SECONDS = 30
# For an earlier job to finish, once the worker has finished the later ones.
_STRAGGLER_SECONDS = 5


def run(case: Case, with_verdis: bool, programs: Programs, folder: Path) -> Result:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as cleanup:
        return _Trial(case, with_verdis, programs, folder, cleanup).run()


class _Trial:
    def __init__(
        self,
        case: Case,
        with_verdis: bool,
        programs: Programs,
        folder: Path,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._case, self._programs, self._folder, self._cleanup = case, programs, folder, cleanup
        self._with_verdis = with_verdis
        self._calls: dict[str, Call] = {}
        self._workers_ended = 0
        self._runs_file = folder / "runs"
        self._runs_file.touch()
        self._scene = self._start_servers()
        self._strike = Strike(case.fault, self._scene)
        cleanup.callback(self._strike.wait_until_over)

        framework = case.framework
        url = f"redis://{HOST}:{self._scene.relay.port}"
        sentinels = self._scene.sentinels.ports if self._scene.sentinels else []
        if with_verdis and framework.uses_proxy:
            url, sentinels = self._start_proxy(url, sentinels), []
        imports_verdis = with_verdis and not framework.uses_proxy
        self._env = programs.environment(url, sentinels, self._runs_file, imports_verdis)
        self._env |= {"KEY_PREFIX": cluster.TAG} if framework.on_cluster else {}
        self._producer = self._start("producer", programs.command(framework.producer), self._env)
        self._worker: Process | None = None

    def _start_worker(self) -> None:
        framework = self._case.framework
        if framework.worker and not self._worker:
            worker = f"{framework.worker} {framework.verdis_flags if self._with_verdis else ''}"
            self._worker = self._start("worker", self._programs.command(worker), self._env)

    def _start(self, name: str, command: list[str], env: dict[str, str]) -> Process:
        process = Process(command, self._folder / f"{name}.log", env, piped=name == "producer")
        self._cleanup.callback(process.kill)
        return process

    def _start_relay(self, server: Server, log_name: str, port: int) -> Relay:
        log = self._cleanup.enter_context((self._folder / log_name).open("w"))
        relay = Relay(port, server.port, log)
        self._cleanup.callback(relay.close)
        server.announce(relay.port)
        return relay

    def _start_servers(self) -> Scene:
        program, folder, fault = self._programs.server, self._folder, self._case.fault
        port, replica_port = (self._cleanup.enter_context(reserved_port()) for _ in range(2))
        if self._case.framework.on_cluster:
            master = cluster.start(program, folder, port, self._cleanup)
        else:
            master = Server(program, folder / "master", self._cleanup)
        relay = self._start_relay(master, "relay.log", port)
        scene = Scene(relay, master, None, self._case.framework.jobs_held, self._runs, folder)
        if fault.needs_replica:
            scene.replica = replica = Server(program, folder / "replica", self._cleanup)
            if fault.needs_sentinels:
                scene.replica_relay = self._start_relay(replica, "replica-relay.log", replica_port)
            replica.follow(relay.port)
            replica.catch_up(master)
        if scene.replica_relay:
            ports = relay.port, scene.replica_relay.port
            scene.sentinels = Sentinels(program, folder / "sentinels", *ports, self._cleanup)
        return scene

    def _start_proxy(self, server_url: str, sentinels: list[int]) -> str:
        address = f"{HOST}:{self._cleanup.enter_context(reserved_port())}"
        command = [str(self._programs.verdis), "proxy", "--listen", address]
        command += [f"--sentinel={HOST}:{port}" for port in sentinels]
        command += ["--master", MASTER_NAME] if sentinels else ["-u", server_url]
        self._start("proxy", command, {})
        require(lambda: "listening on" in (self._folder / "proxy.log").read_text(), "the proxy")
        return f"redis://{address}"

    def run(self) -> Result:
        jobs = [wire.job_name(number) for number in range(self._case.jobs)]
        struck, during, *after = jobs[self._case.struck :]
        self._begin_calmly(jobs[: self._case.struck])
        self._aim_at(struck)
        self._enqueue(struck)
        require(lambda: self._strike.began, "the fault to fire")
        self._enqueue(during)
        self._strike.wait_until_over()
        assert self._strike.began and self._strike.ended

        self._start_worker()
        recovered = self._recover(after)
        wait_for(self._is_drained, _STRAGGLER_SECONDS)
        return Result(
            calls=self._calls,
            struck=struck,
            runs=self._runs(),
            unfinished=self._unfinished(),
            erased=self._scene.erased,
            redelivered=self._requeued() if self._case.fault.ends_master else set(),
            has_moved=bool({struck, during} & self._scene.runs_in_fault),
            workers_ended=self._workers_ended,
            fault_seconds=self._strike.ended - self._strike.began,
            recovery_seconds=recovered - self._strike.ended,
        )

    def _enqueue(self, job: str) -> Call:
        call = self._calls[job] = enqueue(self._producer, job)
        self._scene.relay.log(f"{job} {call.outcome} after {call.seconds:.3f} s")
        return call

    def _begin_calmly(self, jobs: list[str]) -> None:
        if self._case.step != "backlog":
            self._start_worker()
        for job in jobs:
            if not self._enqueue(job).is_confirmed:
                raise BrokenTrial("a call failed before the fault")
            if self._case.step != "backlog":
                require(partial(self._is_done, job), "a job before the fault")
        if self._worker and self._case.framework.blocks_for_jobs:
            require(self._scene.master.has_blocked_client, "the worker to be idle")
        if self._scene.replica:
            self._scene.replica.catch_up(self._scene.master)

    def _aim_at(self, job: str) -> None:
        relay, step = self._scene.relay, self._case.step
        if self._case.fault.forgets:
            self._scene.require_no_fallback()
        relay.peers.lag_seconds = self._case.fault.lag_seconds
        if step in REPLY_STEPS:
            relay.set_reply_trap(job, step == "pop" and self._with_verdis, self._strike.spring)
        else:
            words = self._case.framework.steps[step].format(job=job).split(" ")
            relay.set_trap(words, self._strike.spring)

    def _recover(self, jobs: list[str]) -> float:
        """Runs the jobs after the fault, and returns when the first of them was done."""
        recovered, patience = math.inf, _RECOVERY_SECONDS
        for job in jobs:
            self._supervise()
            # A waived job may never come, and waiting for it would count as a slow recovery.
            if self._enqueue(job).outcome != "confirmed":
                continue
            if not self._wait_until_settled(job, patience):
                patience = _STRAGGLER_SECONDS
            if self._runs()[job]:
                recovered = min(recovered, time.monotonic())
        return recovered

    def _wait_until_settled(self, job: str, seconds: float) -> bool:
        def is_settled() -> bool:
            self._supervise()
            return self._is_done(job) or job in self._past_hope()

        return wait_for(is_settled, seconds)

    def _supervise(self) -> None:
        """Starts an ended worker again, so that its end does not also count as stuck jobs."""
        if self._worker and self._worker.has_ended():
            self._workers_ended += 1
            self._worker.restart()

    def _is_done(self, job: str) -> bool:
        return job in self._runs() and job not in self._unfinished()

    def _is_drained(self) -> bool:
        self._supervise()
        confirmed = {job for job, call in self._calls.items() if call.is_confirmed}
        awaited = self._unfinished() | (confirmed - set(self._runs()))
        return awaited <= self._past_hope()

    def _runs(self) -> Counter[str]:
        if self._case.framework.worker is None:
            return counted_visits(self._scene.master.client)
        return Counter(self._runs_file.read_text().split())

    def _unfinished(self) -> set[str]:
        return self._scene.jobs_held(self._scene.master.client) if self._worker else set()

    def _requeued(self) -> set[str]:
        relays = (self._scene.relay, self._scene.replica_relay)
        return {job for relay in relays if relay for job in relay.requeued}

    def _past_hope(self) -> set[str]:
        """Jobs that are not worth waiting for. That does not excuse them."""
        return self._scene.erased | (set() if self._with_verdis else self._scene.relay.dropped_pops)
