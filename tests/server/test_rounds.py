import asyncio

from loopserve.server.dispatch import STREAMS_PER_ROUND, Dispatcher, Ticket


def test_streams_are_woken_a_few_at_a_time_and_in_turn(make_llm):
    async def rounds():
        dispatcher = Dispatcher(make_llm().engine, 100)
        dispatcher._loop = asyncio.get_running_loop()
        tickets = [Ticket(1, True, 0) for _ in range(2 * STREAMS_PER_ROUND + 3)]
        dispatcher._due = dict.fromkeys(tickets)
        dispatcher._wake_streams()
        assert [ticket.changed.is_set() for ticket in tickets] == [at < STREAMS_PER_ROUND for at in range(len(tickets))]
        await asyncio.wait_for(asyncio.gather(*(ticket.changed.wait() for ticket in tickets)), 30)  # with no more news
        assert not dispatcher._due

    asyncio.run(rounds())
