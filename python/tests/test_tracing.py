"""Verdis's own calls show in OpenTelemetry and Sentry, as redis-py's do."""

import asyncio
import inspect
import subprocess
import sys

import pytest
import redis
import redis.asyncio.cluster
import sentry_sdk
from opentelemetry.instrumentation.redis import RedisInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from servers import Server, wait_for

import verdis


class Spans:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def take(self):
        """The names of the spans since the last call. That of a failed one ends in `!`."""
        self.last = self.exporter.get_finished_spans()
        self.exporter.clear()
        return [span.name + "!" * (not span.status.is_ok) for span in self.last]


@pytest.fixture
def spans():
    spans = Spans()
    RedisInstrumentor().instrument(tracer_provider=spans.provider)
    yield spans
    RedisInstrumentor().uninstrument()


async def done(result):
    return await result if inspect.isawaitable(result) else result


def with_client(server, kind, test):
    """Runs `test`, which awaits through `done`, with a synchronous or an asyncio client."""

    async def main():
        module = verdis if kind == "sync" else verdis.asyncio
        r = module.Redis(host="127.0.0.1", port=server.port)
        await test(r)
        await done(r.close() if kind == "sync" else r.aclose())

    asyncio.run(main())


def body_for(kind, interfere=lambda: None):
    def body(tx):
        tx.queue.set("n", int(tx.get("n") or 0) + 1)
        if tx.attempt == 1:
            interfere()

    async def async_body(tx):
        tx.queue.set("n", int(await tx.get("n") or 0) + 1)
        if tx.attempt == 1:
            interfere()

    return body if kind == "sync" else async_body


each_kind = pytest.mark.parametrize("kind", ["sync", "asyncio"])


@each_kind
@pytest.mark.parametrize("is_per_client", [False, True], ids=["global", "per_client"])
def test_each_call_is_one_span(server, kind, is_per_client, request):
    spans = Spans() if is_per_client else request.getfixturevalue("spans")

    async def test(r):
        if is_per_client:
            RedisInstrumentor.instrument_client(r, tracer_provider=spans.provider)
        assert await done(r.incr("n")) == 1 and spans.take() == ["INCRBY"]
        plain = spans.last[0].attributes
        for marked in (r.once("a"), r.actor("ann")):
            assert await done(marked.incr("n")) > 1 and spans.take() == ["INCRBY"]
            assert spans.last[0].attributes == plain
        await done(r.pipeline().incr("n").get("n").execute())
        assert spans.take() == ["INCRBY GET"]
        plain = spans.last[0].attributes
        for client in (r, r.once("b"), r.actor("ann")):
            for method in ("run", "execute"):
                assert len(await done(getattr(client.pipeline().incr("n").get("n"), method)())) == 2
                assert spans.take() == ["INCRBY GET"] and spans.last[0].attributes == plain
        assert await done(r.transact(body_for(kind), "n"))
        assert spans.take() == ["WATCH", "GET", "SET"]

    with_client(server, kind, test)
    assert server.plain.get("n") == b"10"


@each_kind
def test_errors_show_and_conflicts_are_none(server, spans, kind):
    server.plain.set("text", "x")

    async def test(r):
        spans.take()
        with pytest.raises(redis.ResponseError):
            await done(r.once("a").incr("text"))
        assert spans.take() == ["INCRBY!"]
        for client in (r, r.once("b")):
            report = await done(client.pipeline().incr("text").get("n").run())
            assert [op.verdict for op in report] == ["failed", "confirmed"]
            assert spans.take() == ["INCRBY GET!"]
        outcome = await done(r.transact(body_for(kind, lambda: server.plain.incr("n")), "n"))
        assert outcome and spans.take() == ["WATCH", "GET", "INCRBY", "SET", "GET", "SET"]

    with_client(server, kind, test)


def test_an_outcome_that_raises_nothing_still_marks_its_span(server, spans):
    r = verdis.from_url(server.url, settings=verdis.Settings(deadline=0.2))

    def body(tx):
        tx.queue.incr("n")
        server.kill()

    spans.take()
    assert not r.transact(body, "n") and spans.take() == ["WATCH", "INCRBY!"]
    assert not r.transact(body, "n") and spans.take() == ["WATCH!"]


def test_a_cluster_shows_its_calls(spans):
    with Server(config="cluster-enabled yes", is_node=True) as node:
        node.plain.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        wait_for(lambda: node.plain.set("up", 1))

        async def test(r):
            spans.take()
            await done(r.once(type(r).__name__).incr("n"))
            assert (await done(r.pipeline().incr("n").get("m").run())).ok
            assert spans.take() == ["INCRBY", "INCRBY GET"]
            assert node.port in spans.last[0].attributes.values()

        for kind in (verdis.RedisCluster, verdis.asyncio.RedisCluster):
            asyncio.run(test(kind(host="127.0.0.1", port=node.port)))


def test_sentry_shows_the_calls(server):
    # Sentry cannot be switched off again, so it gets a process of its own.
    subprocess.run([sys.executable, __file__, str(server.port)], check=True)


def check_sentry(port):
    ended = []

    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "span":
                    ended.extend(item.payload.json["items"])

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere, traces_sample_rate=1.0)
    for kind in ("sync", "asyncio"):

        async def test(r, kind=kind):
            await done(r.set("text", "x"))
            with sentry_sdk.start_span(name="request"):
                await done(r.get("plain"))
                await done(r.once(kind).set("marked", 1))
                await done(r.pipeline().incr("n").execute())
                await done(r.actor("ann").pipeline().incr("text").run())
                await done(r.transact(body_for(kind), "n"))

        with_client(type("Server", (), {"port": port}), kind, test)
        sentry_sdk.flush()
        words = [span["name"].split()[0] + "!" * (span["status"] != "ok") for span in ended]
        pipeline = "redis.pipeline.execute"
        expected = ["GET", "SET", pipeline, f"{pipeline}!", "WATCH", "GET", pipeline, "request"]
        assert words == expected, words
        assert all(span["attributes"]["server.port"]["value"] == port for span in ended[:-1])
        ended.clear()


def test_verdis_needs_no_tracer():
    code = """if True:
        import sys
        sys.modules.update(opentelemetry=None, sentry_sdk=None, wrapt=None)
        import verdis, verdis.asyncio"""
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    check_sentry(int(sys.argv[1]))
