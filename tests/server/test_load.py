"""Many streams at once, while clients leave and the engine is suspended."""

import asyncio
import random

from loopserve import SamplingParams
from loopserve.bench.http_client import post
from tests.server.harness import PATIENCE, events, joined

STREAMS = 500
CYCLE = ["/suspend?mode=offload", "/suspend?mode=persist", "/suspend?mode=recompute", "/sleep?mode=keep"]


def test_survivors_are_right_and_every_record_comes_back(serve, make_llm):
    rng = random.Random(0)
    prompts = [f"{rng.randrange(500, 999)}+{rng.randrange(999)}-{rng.randrange(500)}=" for _ in range(STREAMS)]
    leaves_after = [rng.randrange(6) if rng.random() < 0.3 else None for _ in prompts]
    expected = make_llm(max_num_seqs=256, max_num_batched_tokens=1024).generate(prompts, SamplingParams(temperature=0))
    server = serve(device="simulated", engine={"max_num_seqs": 64, "max_num_batched_tokens": 256}, enable_control=True)

    async def stream(prompt, chunks):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(post("/v1/completions", {"prompt": prompt, "temperature": 0, "stream": True}))
        try:
            if chunks is None:
                return events(await reader.readuntil(b"data: [DONE]\n\n"))
            await reader.readuntil(b"\r\n\r\n")
            await opened.wait()
            for _ in range(chunks):
                if b'"finish_reason":null' not in await reader.readuntil(b"\n\n"):
                    break
        finally:
            writer.close()

    async def disturb(streams):
        while server.thread.held_samples < STREAMS:
            await asyncio.sleep(0.01)
        opened.set()
        await asyncio.to_thread(server.control, "/resume")
        cycles = 0
        while not streams.done():
            due = server.thread.stats.ticks + rng.randrange(10, 40)
            while server.thread.stats.ticks < due and not streams.done():
                await asyncio.sleep(0.005)
            for path in (CYCLE[cycles % len(CYCLE)], "/wake_up"):
                await asyncio.to_thread(server.control, path)
            cycles += 1
        return cycles

    async def run():
        async with asyncio.timeout(2 * PATIENCE):
            streams = asyncio.gather(*map(stream, prompts, leaves_after))
            return await disturb(streams), await streams

    opened = asyncio.Event()
    server.control("/pause")
    cycles, answers = asyncio.run(run())
    for chunks, output, leaves in zip(answers, expected, leaves_after, strict=True):
        if leaves is None:
            sample = output.outputs[0]
            assert (joined(chunks, "text"), joined(chunks, "exit_depths")) == (sample.text, sample.exit_depths)
    server.wait_until_idle()
    found = server.metrics()
    assert cycles > len(CYCLE) and found["samples_finished_total:abort"] > 20
    assert found["samples_finished_total:abort"] + found["samples_finished_total:stop"] == STREAMS
    server.control("/reset_prefix_cache")
    assert server.thread.stats.records_free == server.thread.stats.records_total
