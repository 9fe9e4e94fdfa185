"""Runs frameworks through the same faults with Verdis and without. scripts/compare starts it.

The exit is 1 if Verdis is worse anywhere, and 2 if a trial could not be carried out.
"""

import argparse
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plan
from comparison import compare
from faults import FAULTS
from frameworks import FRAMEWORKS
from programs import Programs
from report import table


def _path(text: str) -> Path:
    return Path(text).absolute()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    add = parser.add_argument
    steps = sorted({step for framework in FRAMEWORKS.values() for step in framework.steps})
    add("--short", action="store_true", help="a few cases for each framework and fault")
    add("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    add("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    add("--steps", nargs="+", choices=steps, help="where in a job's life the faults strike")
    add("--seed", type=int, default=1, help="chooses the struck jobs (default 1)")
    add("--jobs", type=int, default=8, help="in each trial (default 8)")
    add("--parallel", type=int, default=4, help="cases at once (default 4)")
    add("--logs", type=_path, default="target/comparison", help="(default target/comparison)")
    for program in ("tools", "server", "verdis", "package"):
        add(f"--{program}", type=_path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.jobs < plan.FEWEST_JOBS or arguments.parallel < 1:
        parser.error(f"--jobs must be at least {plan.FEWEST_JOBS}, and --parallel at least 1")
    return arguments


def main() -> int:
    given = _arguments()
    programs = Programs(given.tools, given.server, given.verdis, given.package)
    choice = plan.Choice(given.frameworks, given.faults, given.steps, given.short)
    cases = plan.cases(choice, given.jobs, given.seed)
    if not cases:
        print("These options leave no case.", file=sys.stderr)
        return 2
    open_files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(open_files, min(8192, most_files)), most_files))
    # As at Ctrl-C, the trials under way then finish, and end their processes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(given.parallel) as pool:
        # The longest come first, so that none of them runs alone at the end.
        order = sorted(cases, key=lambda case: (case.fault.needs_sentinels, case.fault.seconds))[
            ::-1
        ]
        results = pool.map(lambda case: compare(case, programs, given.logs), order)
        by_name = {case.name: result for case, result in zip(order, results, strict=True)}
    outcomes = [by_name[case.name] for case in cases]
    done = [outcome for outcome in outcomes if outcome]

    print("Each entry is plain / Verdis. Times are in seconds.\n")
    print(table(done, "cell", lambda case: f"{case.framework.name}, {case.fault.name}"), end="\n\n")
    print(table(done, "all faults", lambda case: case.framework.name), end="\n\n")
    for case, outcome in zip(cases, outcomes, strict=True):
        if outcome is None:
            print(f"Not carried out: {case.name}")
        elif outcome.worse:
            print(f"Worse: {case.name}: {'; '.join(outcome.worse)}")
    worse = sum(bool(outcome.worse) for outcome in done)
    print(f"Verdis is worse in {worse} of {len(done)} cases. The logs are in {given.logs}.")
    return 1 if worse else 2 if len(done) < len(cases) else 0


if __name__ == "__main__":
    sys.exit(main())
