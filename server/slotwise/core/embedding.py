"""What both processes know of embeddings: how they are pooled, and how inputs share a pass."""

from collections.abc import Iterator, Mapping

from slotwise.core.metadata import hyperparameter

POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of llama_pooling_type


def pooling(flag: str | None, metadata: Mapping[str, str]) -> str:
    """As --pooling says, or else the model's header. Most chat models' headers say nothing."""
    number = hyperparameter(metadata, "pooling_type", "0")
    declared = (name for index, name in enumerate(POOLINGS) if str(index) == number)
    return flag or next(declared, "none")


def packed(inputs: list[list[int]], tokens: int, count: int) -> Iterator[list[list[int]]]:
    """Runs of up to `count` inputs and `tokens` tokens, in order. A longer input is on its own."""
    run: list[list[int]] = []
    size = 0
    for each in inputs:
        if run and (size + len(each) > tokens or len(run) == count):
            yield run
            run, size = [], 0
        run.append(each)
        size += len(each)
    if run:
        yield run
