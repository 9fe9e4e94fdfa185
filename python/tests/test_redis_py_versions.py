"""Which redis-py the package takes, and what it knows of that one's names."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import redis.asyncio
import redis.cluster
from servers import run_python

import verdis
from verdis import _arguments, _version

KNOWS_THE_NAMES = pytest.mark.needs_redis_py((8, 2), "is known, so its names are not checked")
NEWER = "import redis, redis.asyncio; redis.__version__ = '9.1.0'"


def test_an_older_redis_py_fails_at_import():
    result = run_python("import redis; redis.__version__ = '5.0.0'; import verdis")
    assert "ImportError: Verdis needs redis-py 5.0.1 or later, and this is 5.0.0" in result.stderr


@KNOWS_THE_NAMES
def test_a_newer_redis_py_applies_writes_once(server, proxy):
    proxy.lose_reply("INCRBY")
    code = f"{NEWER}; import sys, verdis; print(verdis.from_url(sys.argv[1]).incr('n'))"
    result = run_python(code, proxy.url)
    assert (result.stdout, proxy.fired, server.plain.get("n")) == ("1\n", 1, b"1"), result.stderr


RENAME = """
import inspect
def rename(owner, old):
    for method in filter(inspect.isfunction, vars(owner).values()):
        code = inspect.unwrap(method).__code__
        names = tuple(name + "2" * (name == old) for name in code.co_names)
        inspect.unwrap(method).__code__ = code.replace(co_names=names)
"""


@KNOWS_THE_NAMES
@pytest.mark.parametrize(
    ("change", "missing"),
    [
        (
            "del redis.asyncio.Redis._send_command_parse_response",
            "redis.asyncio.client.Redis._send_command_parse_response",
        ),
        ("del redis._parsers.Encoder", "redis._parsers.Encoder"),
        (
            "del redis.cluster.AbstractStrategy; rename(redis.cluster.TransactionStrategy, '_retry')",
            "redis.cluster.AbstractStrategy._command_queue, redis.cluster.TransactionStrategy._retry",
        ),
    ],
)
def test_a_newer_redis_py_fails_at_import_with_what_it_lacks(change, missing):
    error = run_python(f"{NEWER}\n{RENAME}\n{change}\nimport verdis").stderr.splitlines()[-1]
    assert error.startswith("ImportError") and f"9.1.0, which lacks {missing}. " in error


def private_names(package):
    """Those that its code reads or has as text, and those that it defines or sets."""
    used, made = set(), set()
    for path in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                    made.add(name)
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    made.add(name)
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    used.add(name)
    return ({name for name in names if re.fullmatch(r"_[a-z]\w*", name)} for names in (used, made))


@KNOWS_THE_NAMES
def test_every_private_name_that_the_package_takes_from_redis_py_is_checked():
    (used, made), (_, theirs) = private_names(verdis), private_names(redis)
    taken = (used - made) & theirs
    # Overrides, and attributes that a class declares to be its base's.
    for module in verdis, verdis.asyncio:
        for kind in filter(inspect.isclass, vars(module).values()):
            own = [base for base in kind.__mro__ if base.__module__.startswith("verdis")]
            stock = [base for base in kind.__mro__ if base.__module__.startswith("redis")]
            for base in own if stock else ():
                taken |= {name for name in vars(base) if any(name in vars(one) for one in stock)}
                taken |= inspect.get_annotations(base).keys() - vars(base).keys()
    tables = [*_version.MEMBERS.values(), *_version.ATTRIBUTES.values()]
    checked = {name.rpartition(".")[2] for names in tables for name in names}
    only_in_older_releases = {"_client", "_command_stack"}
    assert (taken & theirs) - checked - only_in_older_releases == set()


@KNOWS_THE_NAMES
def test_type_checkers_know_the_arguments_of_each_client():
    def names(kind):
        return inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs"}

    for_nodes = names(redis.Redis) | set(redis.cluster.REDIS_ALLOWED_KEYS)
    for listed, expected in [
        (_arguments.RedisArguments, names(redis.Redis)),
        (_arguments.AsyncRedisArguments, names(redis.asyncio.Redis)),
        (_arguments.ClusterArguments, names(redis.RedisCluster) | for_nodes),
        (_arguments.AsyncClusterArguments, names(redis.asyncio.RedisCluster)),
    ]:
        assert listed.__optional_keys__ == expected


def test_mypy_finds_a_misspelt_argument(tmp_path):
    clients = ["Redis", "RedisCluster", "asyncio.Redis", "asyncio.RedisCluster"]
    right = ["'h', 1", "host='h', socket_timeout=1, settings=verdis.Settings()"]
    wrong = ["hots='h'", "hots='h', settings=verdis.Settings()", "host=1", "settings={}"]
    calls = [(client, arguments) for client in clients for arguments in right + wrong]
    program = tmp_path / "program.py"
    lines = [f"verdis.{client}({arguments})" for client, arguments in calls]
    program.write_text("\n".join(["import verdis", *lines]))

    run_mypy = "import sys, mypy.api; print(*mypy.api.run(sys.argv[1:])[:2])"
    output = run_python(run_mypy, "--cache-dir", tmp_path, program).stdout
    numbers = re.findall(r"program\.py:(\d+): error: .*\[(?:call-arg|arg-type)\]", output)
    flagged = {calls[int(number) - 2] for number in numbers}
    assert flagged == {call for call in calls if call[1] in wrong}, output
