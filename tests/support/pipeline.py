"""`python -m tests.support.pipeline MODEL LORA ENDPOINTS`: what replies do on two GPUs."""

import json
import random
import re
import sys
from pathlib import Path
from unittest import mock

import llama_cpp

from slotwise.backend import library
from slotwise.core.adapters import mix, salted
from tests.support.engine import Cold, Rig, job, text

model, lora, endpoints = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
rng = random.Random(1)
prompts = [text(rng, length) * 4 for length in (150, 8, 9, 10, 11)]
long = job(prompts[0], 24)
flags = {"rpc": endpoints, "batch_size": 64, "ubatch_size": 64, "warmup": True}
everything = {"spec_type": "draft-mtp,ngram-simple", "lora": [lora]}
with Rig(model, **everything, **flags) as rig, library.listening() as log:
    salt = salted("", mix(rig.loaded.served.bounds.adapters, [1.0]))
    rig.together([job(prompt, 24, cache_salt=salt) for prompt in prompts])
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
