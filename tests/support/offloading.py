"""What a server must do on any device: say what it says on the CPU."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server

SHARED = "The ferry leaves the harbour at seven and reaches the island an hour later. " * 2
PROMPTS = [f"{SHARED}{topic}" for topic in ("Mail", "Milk and bread", "Bicycles, in summer")]
FLAGS = ("-np", 3, "-c", 2048)


def complete(server, prompt):
    return server.post("/completion", prompt=prompt, n_predict=12, temperature=0)


def conversations(server):
    """Three at once, and then each again with its reply and a further line."""
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        first = list(pool.map(lambda prompt: complete(server, prompt), PROMPTS))
        longer = [f"{p}{reply['content']}\nGo on" for p, reply in zip(PROMPTS, first, strict=True)]
        return first, list(pool.map(lambda prompt: complete(server, prompt), longer))


def assert_serves_like_the_cpu(model, device, *flags, env=None):
    with Server(model, *FLAGS, "-dev", "none", "--no-cache-prompt") as server:
        expected = conversations(server)
    with Server(model, *FLAGS, "-dev", device, *flags, env=env) as server:
        assert device.split(",")[0] in server.log
        first, second = conversations(server)
    for replies, references in zip((first, second), expected, strict=True):
        assert [reply["content"] for reply in replies] == [r["content"] for r in references]
    for earlier, later in zip(first, second, strict=True):
        assert later["timings"]["cache_n"] > earlier["tokens_evaluated"] / 2
