"""Where the programs under comparison are, and how they are started."""

from dataclasses import dataclass
from pathlib import Path

APPS = Path(__file__).resolve().parent / "apps"


@dataclass(frozen=True)
class Programs:
    tools: Path
    server: Path
    verdis: Path
    package: Path

    def command(self, template: str, url: str) -> list[str]:
        places = {
            "python": self.tools / "frameworks/bin/python",
            "arq_python": self.tools / "frameworks-arq/bin/python",
            "node": self.tools / "clients/bin/node",
            "apps": APPS,
            "url": url,
        }
        return [word.format_map(places) for word in template.split()]

    def environment(self, url: str, runs_file: Path, imports_verdis: bool) -> dict[str, str]:
        env = {
            "REDIS_URL": url,
            "RUNS_FILE": str(runs_file),
            "NODE_PATH": str(self.tools / "queues/node/node_modules"),
            "PYTHONPATH": str(APPS),
        }
        if imports_verdis:
            env |= {"PYTHONPATH": f"{APPS}:{self.package}", "WITH_VERDIS": "1"}
        return env
