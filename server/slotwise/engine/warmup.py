"""What runs before the first request, so that no fault and no cost is left for it to find."""

import time

from msgspec.structs import replace

from slotwise.backend import buffers
from slotwise.backend.adapters import Adapters
from slotwise.backend.context import BatchItem, Context
from slotwise.core.adapters import mix
from slotwise.decoding.costs import CostModel
from slotwise.decoding.speculation import Drafter
from slotwise.engine.batching import PACED
from slotwise.engine.memory import JointMemory
from slotwise.models import checkup

_TIMED_WIDTHS, _LONGEST_TIMED, _MUCH_FASTER = (32, 64, 256, 1024), 2.0, 1.5


def warm_up(
    context: Context,
    memory: JointMemory,
    drafter: Drafter | None,
    adapters: Adapters,
    snapshots: bool,
    costs: CostModel,
) -> None:
    """The drafter must exist already, since it changes the model's graph and so its buffers."""
    checkup.warm_up(context)
    # On a CPU this would be slow, and prove nothing: RAM is only promised until it is used.
    if context.model.devices != ["CPU"]:
        digests = [file.digest for file in adapters.files]  # all at once make the largest graph
        adapters.apply(context.pointer, mix(digests, [1.0] * len(digests)))
        _run_widest(context, memory, drafter)
        if snapshots and memory.main.recurrent:
            _take_snapshots(context, memory)
    if memory.main.recurrent:  # its state has one size, and the first prompts take several copies
        context.decode([_filler(context, 0, 1)])
        buffers.expect(memory.main.state_size(0))
        memory.clear(0)
    _time_chunks(context, memory, costs)


def _run_widest(context: Context, memory: JointMemory, drafter: Drafter | None) -> None:
    """The buffer for logits, and a backend's own pools, grow with the largest pass so far."""
    width = min(context.n_ubatch, context.n_ctx - 1)
    item = replace(_filler(context, 0, width), outputs=min(width, context.outputs))
    context.decode([item])
    if drafter:
        drafter.observe([item], [width])
        with drafter.drafting(weighed=False) as step:
            step({0: (width, 0)})
    memory.clear(0)


def _take_snapshots(context: Context, memory: JointMemory) -> None:
    """Each sequence id gets its buffer at its first."""
    for id in range(memory.main.scratch):
        context.decode([_filler(context, id, 1)])
        memory.main.snapshot(id, on_device=True)
        memory.clear(id)


def _time_chunks(context: Context, memory: JointMemory, costs: CostModel) -> None:
    """Where a pass has a large fixed cost, the first prompts would pay dearly for finding it."""
    speed = 0.0
    for width in (it for it in _TIMED_WIDTHS if it <= min(context.n_ubatch, context.n_ctx)):
        item, started = _filler(context, 0, width), time.perf_counter()
        context.decode([item])
        costs.observe(width, seconds := time.perf_counter() - started)
        memory.clear(0)
        if not PACED < seconds < _LONGEST_TIMED or width / seconds < _MUCH_FASTER * speed:
            return
        speed = width / seconds


def _filler(context: Context, seq_id: int, width: int) -> BatchItem:
    """Unlike tokens, which wake many experts."""
    return BatchItem(seq_id, 0, [it % context.model.vocabulary.size for it in range(width)])
