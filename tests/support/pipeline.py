"""`python -m tests.support.pipeline MODEL ENDPOINTS`: what replies do on two GPUs, as JSON."""

import json
import random
import re
import sys
from pathlib import Path
from unittest import mock

import llama_cpp

from slotwise.backend import library
from tests.support.engine import Cold, Rig, job, text

model, endpoints = Path(sys.argv[1]), sys.argv[2]
rng = random.Random(1)
long, *short = [job(text(rng, length) * 4, 24) for length in (150, 8, 9, 10, 11)]
flags = {"rpc": endpoints, "batch_size": 64, "ubatch_size": 64, "warmup": True}
with Rig(model, spec_type="draft-mtp,ngram-simple", **flags) as rig, library.listening() as log:
    rig.together([long, *short])
allocations = [it for it in log.lines if re.search("allocated|reallocating|reserving", it)]

with Rig(model, spec_type="none", ctx_checkpoints=0, **flags) as rig:
    with mock.patch.object(
        llama_cpp, "llama_synchronize", wraps=llama_cpp.llama_synchronize
    ) as wait:
        outcome = rig.run(long)
    chunks = rig.stats.decodes_total - len(outcome.tokens)
with Cold(model) as cold:
    cold.check(long, outcome)
print(json.dumps({"allocations": allocations, "chunks": chunks, "waits": wait.call_count}))
