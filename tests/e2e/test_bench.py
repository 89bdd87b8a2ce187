"""`slotwise bench`. Nothing here looks at how large a speed is."""

import csv
import itertools
import json
import re
import statistics

from tests.support.command import refusal, slotwise

QUICK = ("-t", 1, "-p", 32, "-n", 4, "-r", 2)


def test_the_table_has_a_row_for_each_device_depth_and_test(hybrid_model):
    done = slotwise("bench", "-m", hybrid_model, *QUICK, "-d", "0,64", "-dev", "none,none")
    header, rule, *rows = (re.split(r" *\| *", line)[1:-1] for line in done.stdout.splitlines())
    assert all(re.fullmatch("-+:?", cell) for cell in rule)
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    assert [row["test"] for row in rows] == 2 * ["pp32", "tg4", "pp32 @ d64", "tg4 @ d64"]
    assert {(row["dev"], row["threads"], row["model"][:6]) for row in rows} == {
        ("CPU", "1", "qwen35")
    }
    assert all(re.fullmatch(r"[\d.]+ ± [\d.]+", row["t/s"]) for row in rows)
    assert done.stderr == ""


def test_json_with_a_servers_preset(moe_model):
    flags = ["--preset", "qwen3.6-35b-a3b-16gb", "-o", "json", "--log-jsonl"]
    done = slotwise("bench", "-m", moe_model, *QUICK, *flags)
    prompt, generation = json.loads(done.stdout)
    assert (prompt["n_prompt"], generation["n_gen"], prompt["type_k"]) == (32, 4, "q8_0")
    assert prompt["avg_ts"] == statistics.mean(prompt["samples_ts"])
    assert "--ctx-size has no effect" in done.stderr


def test_a_wrong_device_is_refused_before_any_run(draft_model):
    assert "no device Nope0" in refusal("bench", "-m", draft_model, "-dev", "none,Nope0")


def test_lists_of_values_and_models_give_every_combination(dense_model, draft_model):
    lists = ["-m", dense_model, "-m", draft_model, "-ctk", "f16,q8_0", "-mmp", "0,1", "-fa", 1]
    done = slotwise("bench", *lists, "-t", 1, "-p", 0, "-n", 1, "-r", 1, "-o", "csv")
    rows = csv.DictReader(done.stdout.splitlines())
    assert [(row["file"], row["type_k"], row["mmap"]) for row in rows] == list(
        itertools.product(["dense.gguf", "draft.gguf"], ["f16", "q8_0"], ["False", "True"])
    )


def test_a_combination_that_cannot_run_is_left_out(draft_model):
    lists = ["-fa", "0,1", "-ctv", "q8_0", "-ub", "16,32"]
    done = slotwise("bench", "-m", draft_model, *lists, "-t", 1, "-p", 0, "-n", 1, "-r", 1)
    header, _, *rows = (re.split(r" *\| *", line)[8:-2] for line in done.stdout.splitlines())
    assert header == ["flash_attn", "ubatch_size", "test"]
    assert rows == [["on", "16", "tg1"], ["on", "32", "tg1"]]
    assert (done.returncode, done.stderr.count("left out flash_attn off")) == (1, 2)
