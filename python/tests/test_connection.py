"""What libraries and long-lived clients expect of one connection."""

import asyncio
import select
import time

import pytest
import redis
from servers import Server

import verdis


def test_a_command_leaves_before_its_reply_is_asked_for(server):
    """kombu sends BRPOP, and reads only once the socket is readable."""
    connection = verdis.Connection(host="127.0.0.1", port=server.port)
    for _ in range(2):
        connection.send_command("GET", "n")
        assert select.select([connection._sock], [], [], 30)[0]
        assert connection.read_response() is None
        connection.disconnect()


def test_a_restart_while_idle_leaves_no_write_in_doubt(server):
    def restart():
        server.kill()
        server.start()

    r = verdis.from_url(server.url, single_connection_client=True)
    r.incr("n")
    restart()
    assert r.incr("n") == 1

    async def main():
        async with verdis.asyncio.from_url(server.url, single_connection_client=True) as r:
            await r.incr("n")
            await asyncio.to_thread(restart)
            assert await r.incr("n") == 1

    asyncio.run(main())


def test_a_subscriber_can_read_before_it_subscribes(server):
    async def main():
        async with verdis.asyncio.from_url(server.url) as r, r.pubsub() as subscriber:
            await subscriber.connect()
            reader = asyncio.create_task(subscriber.get_message(timeout=30))
            await asyncio.sleep(0)
            await subscriber.subscribe("news")
            return await reader

    assert asyncio.run(main())["type"] == "subscribe"


def test_handshakes_that_overlap_leave_the_session_on(server, proxy):
    async def main():
        connection = verdis.asyncio.Connection(host=proxy.host, port=proxy.port)
        first, second = (
            connection._handshake(lambda pause=pause: asyncio.sleep(pause)) for pause in (0, 0.01)
        )
        await asyncio.gather(first, second)
        await connection.send_command("INCRBY", "n", 1)
        reply = await connection.read_response()
        await connection.disconnect()
        return reply

    proxy.lose_reply("INCRBY")
    assert (asyncio.run(main()), proxy.fired) == (1, 1)


def test_reading_on_after_a_failure_does_not_wait():
    """An asyncio cluster pipeline asks for every reply, whatever the last one was."""

    async def main(port):
        settings = verdis.Settings(deadline=0)
        connection = verdis.asyncio.Connection(
            host="127.0.0.1", port=port, settings=settings, socket_timeout=None
        )
        await connection.send_packed_command(connection.pack_commands([("GET", "n")] * 2))
        for _ in range(2):
            with pytest.raises(redis.ConnectionError):
                await connection.read_response()

    with Server(config="cluster-enabled yes", is_node=True) as node_without_slots:
        asyncio.run(main(node_without_slots.port))


def test_a_module_pipeline_has_a_session(r, server, proxy):
    proxy.lose_reply("INCRBY")
    assert r.json().pipeline().incr("n").execute() == [1]
    assert (proxy.fired, server.plain.get("n")) == (1, b"1")


def test_a_pipeline_shows_its_scripts_to_the_session(r, server, proxy):
    source = f"return redis.call('INCR', 'n') -- {time.time()}"
    server.plain.script_load(source)
    pipe = r.pipeline(False)
    pipe.register_script(source)()
    proxy.lose_reply("EVAL")
    assert (pipe.execute(), proxy.fired) == ([1], 1)
    assert server.plain.get("n") == b"1"
