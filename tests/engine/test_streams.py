import asyncio

from loopserve.engine.streams import STREAMS_PER_ROUND, OutputRouter, OutputStream


def test_streams_are_woken_a_few_at_a_time_and_in_turn():
    async def rounds():
        router = OutputRouter()
        streams = [OutputStream(1, True) for _ in range(2 * STREAMS_PER_ROUND + 3)]
        router._due = dict.fromkeys(streams)
        router._wake_streams()
        assert [stream.changed.is_set() for stream in streams] == [at < STREAMS_PER_ROUND for at in range(len(streams))]
        await asyncio.wait_for(
            asyncio.gather(*(stream.changed.wait() for stream in streams)), 30
        )  # without more output
        assert not router._due

    asyncio.run(rounds())
