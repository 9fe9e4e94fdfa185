"""Runs one application through one fault, on servers of its own."""

import contextlib
import math
import shutil
import time
from collections import Counter
from pathlib import Path

import wire
from faults import Scene, Strike
from frameworks import counted_visits
from plan import Case
from processes import HOST, BrokenTrial, Process, require, reserved_port, wait_for
from producer import Call, enqueue
from programs import Programs
from relay import Relay
from results import Result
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
        self._calls: dict[str, Call] = {}
        self._workers_ended = 0
        self._runs_file = folder / "runs"
        self._runs_file.touch()
        self._scene = self._start_servers()
        self._strike = Strike(case.fault, self._scene)
        cleanup.callback(self._strike.wait_until_over)

        framework = case.framework
        url = f"redis://{HOST}:{self._scene.relay.port}"
        if with_verdis and framework.uses_proxy:
            url = self._start_proxy(url)
        imports_verdis = with_verdis and not framework.uses_proxy
        env = programs.environment(url, self._runs_file, imports_verdis)
        self._producer = self._start("producer", programs.command(framework.producer, url), env)
        self._worker = None
        if framework.worker:
            worker = f"{framework.worker} {framework.verdis_flags if imports_verdis else ''}"
            self._worker = self._start("worker", programs.command(worker, url), env)

    def _start(self, name: str, command: list[str], env: dict[str, str]) -> Process:
        process = Process(command, self._folder / f"{name}.log", env, piped=name == "producer")
        self._cleanup.callback(process.kill)
        return process

    def _start_servers(self) -> Scene:
        master = Server(self._programs.server, self._folder / "master", self._cleanup)
        replica = None
        if self._case.fault.needs_replica:
            replica = Server(self._programs.server, self._folder / "replica", self._cleanup)
            replica.follow(master)
            replica.catch_up(master)
        log = self._cleanup.enter_context((self._folder / "relay.log").open("w"))
        relay = Relay(self._cleanup.enter_context(reserved_port()), master.port, log)
        self._cleanup.callback(relay.close)
        return Scene(relay, master, replica, self._case.framework.jobs_held)

    def _start_proxy(self, server_url: str) -> str:
        address = f"{HOST}:{self._cleanup.enter_context(reserved_port())}"
        command = [str(self._programs.verdis), "proxy", "--listen", address, "-u", server_url]
        self._start("proxy", command, {})
        require(lambda: "listening on" in (self._folder / "proxy.log").read_text(), "the proxy")
        return f"redis://{address}"

    def run(self) -> Result:
        jobs = [wire.job_name(number) for number in range(self._case.jobs)]
        struck, during, *after = jobs[self._case.struck :]
        for job in jobs[: self._case.struck]:
            self._run_calmly(job)
        if self._case.framework.blocks_for_jobs:
            require(self._scene.master.has_blocked_client, "the worker to be idle")

        words = self._case.framework.steps[self._case.step].format(job=struck).split(" ")
        self._scene.relay.set_trap(words, self._strike.spring)
        self._enqueue(struck)
        require(lambda: self._strike.began, "the fault to fire")
        self._enqueue(during)
        self._strike.wait_until_over()
        assert self._strike.began and self._strike.ended

        recovered = self._recover(after)
        wait_for(self._is_drained, _STRAGGLER_SECONDS)
        return Result(
            calls=self._calls,
            struck=struck,
            runs=self._runs(),
            unfinished=self._unfinished(),
            taken_by_fault=self._taken_by_fault(),
            redelivered=self._scene.relay.requeued if self._case.fault.ends_master else set(),
            workers_ended=self._workers_ended,
            fault_seconds=self._strike.ended - self._strike.began,
            recovery_seconds=recovered - self._strike.ended,
        )

    def _enqueue(self, job: str) -> Call:
        call = self._calls[job] = enqueue(self._producer, job)
        self._scene.relay.log(f"{job} {call.outcome} after {call.seconds:.3f} s")
        return call

    def _run_calmly(self, job: str) -> None:
        if not self._enqueue(job).is_confirmed:
            raise BrokenTrial("a call failed before the fault")
        require(lambda: self._is_done(job), "a job before the fault")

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
            return self._is_done(job) or job in self._taken_by_fault()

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
        return awaited <= self._taken_by_fault()

    def _runs(self) -> Counter[str]:
        if self._worker is None:
            return counted_visits(self._scene.master.client)
        return Counter(self._runs_file.read_text().split())

    def _unfinished(self) -> set[str]:
        return self._scene.jobs_held(self._scene.master.client) if self._worker else set()

    def _taken_by_fault(self) -> set[str]:
        return self._scene.relay.dropped_pops | self._scene.erased
