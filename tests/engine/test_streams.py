import asyncio
from random import Random

import pytest

from loopserve import SamplingParams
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


def test_a_step_builds_outputs_only_for_samples_that_run(make_llm):
    engine, built = make_llm(max_num_seqs=4).engine, {}
    engine.add_request("a", "1+1=", SamplingParams(n=200, max_tokens=2, max_loops=1, ignore_eos=True))
    while engine.has_unfinished_requests():
        for output in engine.step():
            built |= {id(sample): sample for sample in output.outputs}
            assert set(output.changed) == {sample.index for sample in output.outputs if sample.new_token_ids}
    assert len(built) <= 200 * 4  # the first, one for each token, and one whose `new_` fields are empty again


@pytest.mark.parametrize("seed", range(4))
def test_a_reader_that_skips_outputs_gets_every_token_once(make_llm, seed):
    engine, random, stream = make_llm(max_num_seqs=3).engine, Random(seed), OutputStream(1, True)
    engine.add_request("a", "1+1=", SamplingParams(n=9, temperature=3, max_tokens=5, max_loops=2, seed=seed))
    joined, ended, snapshots = [[] for _ in range(9)], [], []
    while engine.has_unfinished_requests():
        for output in engine.step():
            stream.put(0, output)
            if output.finished or random.random() < 0.3:
                stream.changed.set()
                read = asyncio.run(stream.read())[0][0]
                for sample in read.outputs:
                    joined[sample.index] += sample.new_token_ids
                ended += [index for index in read.changed if read.outputs[index].finish_reason]
                snapshots.append((read, [sample.new_token_ids for sample in read.outputs]))
    assert joined == [sample.token_ids for sample in read.outputs]
    assert sorted(ended) == list(range(9))
    assert all([sample.new_token_ids for sample in output.outputs] == news for output, news in snapshots)
