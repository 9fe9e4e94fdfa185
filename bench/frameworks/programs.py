"""Where the programs under comparison are, and how they are started."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sentinels import MASTER_NAME

APPS = Path(__file__).resolve().parent / "apps"


@dataclass(frozen=True)
class Programs:
    tools: Path
    server: Path
    verdis: Path
    package: Path

    def command(self, template: str) -> list[str]:
        places = {
            "python": self.tools / "frameworks/bin/python",
            "arq_python": self.tools / "frameworks-arq/bin/python",
            "node": self.tools / "clients/bin/node",
            "apps": APPS,
        }
        return [word.format_map(places) for word in template.split()]

    def environment(
        self, url: str, sentinels: Sequence[int], runs_file: Path, imports_verdis: bool
    ) -> dict[str, str]:
        """An application that is given Sentinels asks them, and does not use the URL."""
        env = {
            "REDIS_URL": url,
            "SENTINEL_PORTS": " ".join(map(str, sentinels)),
            "MASTER_NAME": MASTER_NAME,
            "RUNS_FILE": str(runs_file),
            "NODE_PATH": str(self.tools / "queues/node/node_modules"),
            "PYTHONPATH": str(APPS),
        }
        if imports_verdis:
            env |= {"PYTHONPATH": f"{APPS}:{self.package}", "WITH_VERDIS": "1"}
        return env
