"""What a server must do on any device: say what it says on the CPU."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server, wait_for

SHARED = "The ferry leaves the harbour at seven and reaches the island an hour later. " * 2
PROMPTS = [f"{SHARED}{topic}" for topic in ("Mail", "Milk and bread", "Bicycles, in summer")]
PATIENCE = 900  # seconds: a software driver compiles each pipeline at its first use
FLAGS = ("-np", 3, "-c", 2048, "--hang-seconds", PATIENCE)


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
    with Server(model, *FLAGS, "-dev", device, *flags, env=env, wait=False) as server:
        wait_for(lambda: "url " in server.log or server.process.poll() is not None, PATIENCE)
        server.wait().http.timeout = PATIENCE
        assert device.split(",")[0] in server.log
        first, second = conversations(server)
    for replies, references in zip((first, second), expected, strict=True):
        for reply, reference in zip(replies, references, strict=True):
            text, expected_text = reply["content"], reference["content"]
            assert text == expected_text, (text, expected_text)
    for earlier, later in zip(first, second, strict=True):
        assert later["timings"]["cache_n"] > earlier["tokens_evaluated"] / 2
