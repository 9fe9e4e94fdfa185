"""The public API against its snapshot. To add what is new: `python python/tests/test_api.py`."""

import enum
import importlib
import inspect
import typing
from pathlib import Path

import redis.asyncio

SNAPSHOT = Path(__file__).with_name("api.txt")
MODULES = ("", ".asyncio", ".cluster", ".exceptions", ".sentinel", ".testing", ".pytest_plugin")


def is_own(thing):
    return getattr(thing, "__module__", "").startswith("verdis")


def parameters(function):
    """A line for each, so that a new optional one removes no line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and "Unpack" in str(parameter.annotation):
            options = eval(parameter.annotation, inspect.unwrap(function).__globals__)
            yield from (f"{name}=" for name in typing.get_args(options)[0].__annotations__)
        elif parameter.name != "self":
            shown = parameter.replace(annotation=parameter.empty)
            is_named = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            yield str(shown) if is_named else f"{place}: {shown}"


def lines_of_function(path, function):
    yield f"{path}(){' async' * inspect.iscoroutinefunction(function)}"
    yield from (f"{path}({parameter})" for parameter in parameters(function))


def lines_of_class(path, kind):
    own = [base for base in kind.__mro__ if is_own(base)]
    foreign = [base for base in kind.__mro__ if base not in own]
    for base in {base for each in own for base in each.__bases__} - {object, typing.Generic}:
        if base in foreign or issubclass(base, Exception):
            yield f"{path} is a {base.__module__.split('.')[0]} {base.__name__}"
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in kind)
        return
    if issubclass(
        kind, (redis.connection.AbstractConnection, redis.asyncio.connection.AbstractConnection)
    ):
        return
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in names:
        member = inspect.getattr_static(kind, name, None)
        is_protocol = name in (
            "__iter__",
            "__aiter__",
            "__enter__",
            "__aenter__",
            "__getitem__",
            "__bool__",
        )
        # What redis-py has is redis-py's to keep, and differs between its versions.
        is_stock = any(hasattr(base, name) for base in foreign if base.__module__[:5] == "redis")
        if is_stock or (name.startswith("_") and not is_protocol):
            continue
        if callable(member):
            yield from lines_of_function(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}"
    if kind.__name__ in ("Settings", "FaultProxy"):
        yield from lines_of_function(path, kind)


def public_api():
    lines, described = set(), {}
    for suffix in MODULES:
        module = importlib.import_module(f"verdis{suffix}")
        own = [name for name, thing in vars(module).items() if is_own(thing) and name[0] != "_"]
        for name in getattr(module, "__all__", own):
            thing, path = getattr(module, name), f"verdis{suffix}.{name}"
            first = described.setdefault(id(thing), path)
            lines.add(path)
            if first == path and is_own(thing):
                describe = lines_of_class if inspect.isclass(thing) else lines_of_function
                lines.update(describe(path, thing))
    return lines


def test_nothing_public_was_changed_or_removed():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - public_api()) == []


def test_all_that_is_public_is_meant_to_stay():
    assert sorted(public_api() - set(SNAPSHOT.read_text().splitlines())) == []


if __name__ == "__main__":
    lines = public_api()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(lines)))
