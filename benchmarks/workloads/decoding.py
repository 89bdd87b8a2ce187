"""Plain generation, where the kernels are the same and only the overhead differs."""

from benchmarks.client import Json
from benchmarks.inputs import headless_hybrid, smol_135m, wide_hybrid
from benchmarks.workload import NOISY, Metric, exactly, message, throughput, workload

TOPICS = ("a lighthouse keeper", "the history of tea", "a night train", "how bees find flowers")


def essays(tokens: int, **fields) -> list[Json]:
    prompts = (f"Write a long essay about {topic}." for topic in TOPICS)
    return [exactly(tokens, message("user", prompt), **fields) for prompt in prompts]


@workload(
    smol_135m,
    "-c 8192 -np 4 -t 2",
    Metric("one stream", "tokens/s", goal=0.95),
    Metric("four streams", "tokens/s", goal=0.95),
    rounds=NOISY,
)
def prose(server):
    """A story of 160 tokens alone, then four essays of 96 tokens at once. They are sampled at the
    default temperature, so they seldom repeat themselves and drafts rarely help.
    """
    alone = server.chat(exactly(160, message("user", "Tell a long story about a fox.")))
    return throughput([alone]), throughput(server.together(essays(96)))


@workload(
    headless_hybrid,
    "-c 8192 -np 4 -t 1",
    Metric("four streams", "tokens/s", goal=1),
    tuned=["-kvu"],
    rounds=NOISY,
)
def overhead(server):
    """Four sampled streams of 768 tokens on a model so small that the server's own work counts,
    as it does on a fast GPU.
    """
    return [throughput(server.together(essays(768)))]


@workload(wide_hybrid, "-c 8192 -np 4 -t 1", Metric("four streams", "tokens/s", goal=1), rounds=5)
def large_vocabulary(server):
    """Four sampled streams of 128 tokens on a tiny model with a full-size vocabulary, so that
    the sampler's work counts.
    """
    return [throughput(server.together(essays(128)))]
