"""Each kind of drafter guesses what it guesses in a real llama-server."""

import random
import re

import httpx
import pytest

from benchmarks.server import Server as Rival
from tests.support.engine import EXACT, Rig, job, text
from tests.support.random_drafters import PAIRS, write_pair

PROMPT, LENGTH, DEPTH = text(random.Random(2), 150), 60, 4
FLAGS = ["-t", "1", "-c", "2048", "-np", "1", "-fa", "off", "--spec-draft-n-max", str(DEPTH), "-v"]
FLAGS += [word for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for word in (flag, "f32")]


def theirs(binary, model, draft, spec_type):
    """Its tokens, its counts of drafted and accepted ones, and the guesses that it logs."""
    command = [binary, "-m", model, "-md", draft, "--spec-type", spec_type, *FLAGS]
    rival = Rival(command, {"LLAMA_BATCH_DEBUG": "2"}, model.parent)
    rival.start()
    try:
        body = {"prompt": PROMPT, "n_predict": LENGTH, "temperature": 0, "return_tokens": True}
        reply = httpx.post(f"http://127.0.0.1:{rival.port}/completion", json=body).json()
    finally:
        rival.stop()
    log, timings = rival.log.read_text(errors="replace"), reply["timings"]
    guesses = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", log)
    counts = timings["draft_n"], timings["draft_n_accepted"]
    return reply["tokens"], counts, [*map(int, guesses or verified(log))]


def verified(log):
    """DFlash2 logs no guesses. They are the tails of the batches that are all outputs."""
    for batch in log.split("added ubatch to split"):
        rows = re.findall(r"id = +(\d+) .*output = (\d)", batch)
        if all(output == "1" for _, output in rows):
            yield from (token for token, _ in rows[1:])


@pytest.mark.parametrize("name", PAIRS)
def test_drafts_are_llama_servers(llama_server, name, tmp_path, monkeypatch):
    model, draft, spec_type = write_pair(name, tmp_path)
    tokens, counts, guesses = theirs(llama_server, model, draft, spec_type)
    flags = {"spec_type": (spec_type,), "spec_draft_model": draft, "spec_draft_n_max": DEPTH}
    with Rig(model, **flags, **EXACT) as rig:
        propose, drafted = rig.loaded.speculator.propose, []

        def watched(*arguments):
            drafts = propose(*arguments)
            drafted.extend(token for each in drafts.values() for token in each.tokens)
            return drafts

        monkeypatch.setattr(rig.loaded.speculator, "propose", watched)
        outcome = rig.run(job(PROMPT, LENGTH))
    usage = outcome.end.usage
    print(f"{name}: {usage.draft_accepted} of {usage.draft_tokens} drafted tokens accepted")
    assert outcome.tokens == tokens
    assert (usage.draft_tokens, usage.draft_accepted) == counts
    whole = len(drafted) - DEPTH * DEPTH  # the last drafts are cut to the reply's length
    assert drafted[:whole] == guesses[:whole] and whole > LENGTH
