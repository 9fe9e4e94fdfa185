import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/python"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("half_failed_pipeline", "LPUSH failed WRONGTYPE"),
        ("interrupted_watch", "['billing']\ncommitted [] []\nthe limit is 10"),
        ("replayed_hour", "copied 6 orders\nthe second run copied 0"),
    ],
)
def test_example(server, name, line):
    command = [sys.executable, EXAMPLES / f"{name}.py", server.url]
    assert line in subprocess.check_output(command, text=True)
