"""Streams that share the machine with long prompts."""

from benchmarks.inputs import code, smol_135m
from benchmarks.workload import NOISY, Metric, elapsed, exactly, message, throughput, workload


@workload(
    smol_135m,
    "-c 8192 -np 4 -t 2",
    Metric("longest gap", "s", goal=10),
    Metric("both done", "s", goal=1 / 1.2),
    tuned=["-b 64"],
    rounds=NOISY,
)
def stall(server):
    """A prompt of 1,500 tokens arrives some ten tokens into a stream of 128. The gap is the
    longest wait between two pieces of that stream's text; keep-alive events do not end it.
    """
    long_prompt = exactly(8, message("user", server.cut(code(0, 12_000), 1470)))
    story = exactly(128, message("user", "Tell a long story about a fox."))
    with server.meanwhile(story, after_chunks=10) as stream:
        other = server.chat(long_prompt)
    return stream.longest_gap, elapsed([stream, other])


@workload(
    smol_135m,
    "-c 8192 -np 4 -t 2",
    Metric("decoding", "tokens/s", goal=0.95),
    Metric("prompts", "s", goal=0.95),
    env={"LLAMA_KV_ROWS_DISABLE": "1"},
    rounds=NOISY,
)
def deep_streams(server):
    """Four unrelated prompts of 800 tokens are computed at once, then sent again for 48 tokens
    each. The variable makes attention scan other sequences' cells, as on Vulkan, which is the
    worst case for a shared pool. With `-np 4`, llama-server has a pool for each slot, its best.
    """
    prompts = [message("user", server.cut(code(20_000 * i, 8000), 770)) for i in range(1, 5)]
    cold = server.together([exactly(1, prompt) for prompt in prompts])
    warm = server.together([exactly(48, prompt) for prompt in prompts])
    return throughput(warm), elapsed(cold)
