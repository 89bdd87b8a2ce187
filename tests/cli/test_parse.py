import shlex
from pathlib import Path

import pytest

from slotwise.cli.parse import parse
from slotwise.cli.precedence import notes_on_overruled
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.engine import Devices
from slotwise.core.settings.flag import flag
from slotwise.models.resolve import located


def parsed(line, **environment):
    return parse(Settings, shlex.split(line), environment)


def given_by(line, **environment):
    return parsed(line, **environment).settings.model_dump(exclude_defaults=True)


MODEL_CARD_LINES = {
    "-m M -ngl 99 --cpu-moe -c 131072 --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0 "
    "--host 0.0.0.0 --port 8080": Settings(
        model="M",
        n_gpu_layers=99,
        cpu_moe=True,
        ctx_size=131072,
        flash_attn="on",
        cache_type_k="q8_0",
        cache_type_v="q8_0",
        host="0.0.0.0",
    ),
    "--model M --n-gpu-layers 99 --ctx-size 1000 --batch-size 2048 --ubatch-size 512 --parallel 4 "
    "--cont-batching --flash-attn on --jinja --reasoning on --reasoning-budget 0 --temp 0.6 "
    "--top-k 20 --min-p 0 --repeat-penalty 1.0 --no-warmup": Settings(
        model="M",
        n_gpu_layers=99,
        ctx_size=1000,
        batch_size=2048,
        ubatch_size=512,
        parallel=4,
        flash_attn="on",
        reasoning="on",
        reasoning_budget=0,
        temperature=0.6,
        top_k=20,
        min_p=0,
        repeat_penalty=1,
        warmup=False,
    ),
    "-m M -c 262144 -ctk f16 -ctv f16 -fa 1 -sm layer": Settings(
        model="M", ctx_size=262144, flash_attn="on"
    ),
    "-m M --slots --metrics -t 64 -cb --no-warmup --no-mmap --mlock --jinja -fa on -ctk q8_0 "
    "-ctv q8_0 -b 2048 -ub 2048 -c 524288 -np 5 -ngl 99 --chat-template-file chat_template.jinja "
    "--spec-type draft-mtp --spec-draft-n-max 3 --temp 0.9 --top-p 0.95 --top-k 20 --min-p 0.01 "
    "--repeat-penalty 1.1": Settings(
        model="M",
        threads=64,
        warmup=False,
        mmap=False,
        mlock=True,
        flash_attn="on",
        cache_type_k="q8_0",
        cache_type_v="q8_0",
        batch_size=2048,
        ubatch_size=2048,
        ctx_size=524288,
        parallel=5,
        n_gpu_layers=99,
        chat_template_file="chat_template.jinja",
        spec_type="draft-mtp",
        spec_draft_n_max=3,
        temperature=0.9,
        top_p=0.95,
        top_k=20,
        min_p=0.01,
        repeat_penalty=1.1,
    ),
}


@pytest.mark.parametrize("line", MODEL_CARD_LINES, ids=range(4))
def test_lines_from_model_cards_are_read_without_a_note(line, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 512)
    result = parsed(line)
    assert result.settings.model_dump() == MODEL_CARD_LINES[line].model_dump()
    assert result.notes == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--ctx-size=64", {"ctx_size": 64}),
        ("--ctx_size 64", {"ctx_size": 64}),
        ("-c 8 -c 64", {"ctx_size": 64}),
        ("-c 0 -np -1 -t -1 -n -1 -s -1 -ngl auto --sleep-idle-seconds -1", {}),
        ("-n 0 -s 0 -ngl 0", {"n_predict": 0, "seed": 0, "n_gpu_layers": 0}),
        ("-ngl all -cram -1", {"n_gpu_layers": -1, "cache_ram": -1}),
        ("--presence-penalty -0.5", {"presence_penalty": -0.5}),
        ("-fa -c 64", {"flash_attn": "on", "ctx_size": 64}),
        ("-fa --ctx_size 64", {"flash_attn": "on", "ctx_size": 64}),
        ("-fa '--mlock\r'", {"flash_attn": "on", "mlock": True}),
        ("-fa off -rea 0", {"flash_attn": "off", "reasoning": "off"}),
        ("-nkvo -nocb --no-webui", {"kv_offload": False, "cont_batching": False, "ui": False}),
        ("--no-warmup --warmup --mlock=false", {}),
        ("-a x,y -a z", {"alias": ("x", "y", "z")}),
        ("-ts 3/1,0.5", {"tensor_split": (3, 1, 0.5)}),
        ("-l 7+1 -l 8-inf", {"logit_bias": ((7, 1), (8, float("-inf")))}),
        ("-ot 'blk\\.(?=1).*=CPU'", {"override_tensor": (("blk\\.(?=1).*", "CPU"),)}),
        (
            "--override-kv a=int:1,b=bool:true --override-kv c=str:x:=y",
            {"override_kv": (("a", 1), ("b", True), ("c", "x:=y"))},
        ),
        ("--samplers 'top-k;temp'", {"samplers": ("top_k", "temperature")}),
        ("--sampler-seq kt", {"samplers": ("top_k", "temperature")}),
        ("--samplers typ", {"samplers": ("typ_p",)}),
        ("--samplers temp", {"samplers": ("temperature",)}),
        ("--dry-sequence-breaker none", {"dry_sequence_breakers": ()}),
        ("-r 'a,\\n' -r ' '", {"reverse_prompt": ("a,\n", " ")}),
        ("-r '\\n' --no-escape", {"reverse_prompt": ("\\n",)}),
        ("--spec-type draft-mtp --spec-default", {"spec_type": ("draft-mtp", "ngram-mod")}),
        ("--model=~/m.gguf", {"model": Path.home() / "m.gguf"}),
        ("-c 64 ' ' '' '--mlock\r'", {"ctx_size": 64, "mlock": True}),
    ],
)
def test_spellings(line, expected):
    assert given_by(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ctx-sise 8", "unknown flag --ctx-sise; did you mean --ctx-size?"),
        ("-ctx 8", "unknown flag -ctx; did you mean --ctx-size?"),
        ("--ngl 8", "unknown flag --ngl; did you mean -ngl?"),
        ("\N{EN DASH}ctx-size 8", "did you mean --ctx-size?"),
        ("m.gguf", "did you mean -m m.gguf?"),
        ("-m --port 1", "-m needs a value"),
        ("-a --api_key=secret", "-a needs a value"),
        ("--mlock yes", "unexpected 'yes'"),
        ("-c many", "-c 'many': should be a valid integer"),
        ("-c 4294967304", "-c '4294967304': should be less than"),
        ("-c 131072000", "-c '131072000': should be less than or equal to 33554432"),
        ("--api-prefix /{a:b}", "--api-prefix '/{a:b}'"),
        ("--temp nan", "--temp 'nan': should be a finite number"),
        ("-l 7+1nan", "-l '+1nan': should be a valid number"),
        ("-ctk q9", "-ctk 'q9': should be 'f32', 'f16'"),
        ("--override-kv a=int:x", "expected KEY=TYPE:VALUE"),
        ("--chat-template-kwargs '[1]'", "should be a valid dictionary"),
        ("--spec-type draft-simple", "needs a draft model"),
        ("-md d.gguf --spec-type ngram-mod", "a draft model is only used with"),
        ("--control-vector a.gguf", "--control-vector is not supported: control vectors"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(StartupError) as error:
        parsed(line)
    assert message in str(error.value)


def test_a_flag_that_cannot_matter_gets_a_note_and_keeps_its_value_to_itself():
    result = parsed("--no-jinja --prio-batch -1 --cache-reuse 256 --swa-full -c 64")
    assert result.settings.model_dump(exclude_defaults=True) == {"ctx_size": 64}
    assert sorted(note.split(" has no effect: ")[0] for note in result.notes) == [
        "--cache-reuse",
        "--no-jinja",
        "--prio-batch",
        "--swa-full",
    ]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("-m m -hf a/b", "--model has no effect beside --hf-repo"),
        ("-md d -hfd a/b", "--spec-draft-model has no effect beside --spec-draft-hf"),
        ("-cmoe -ncmoe 3", "--n-cpu-moe has no effect beside --cpu-moe"),
        ("-lm dio --mlock --no-mmap", "--mlock, --mmap have no effect beside --load-mode"),
        ("--chat-template a --chat-template-file b", "--chat-template has no effect beside"),
        ("--rope-scale 2 --rope-freq-scale 1", "--rope-freq-scale has no effect beside"),
        ("--fit off -fitt 0", "--fit-target has no effect with --fit off"),
        ("--cache-disk 0 --cache-dir d", "--cache-dir has no effect with --cache-disk 0"),
        ("--rerank --pooling mean", "--pooling has no effect beside --reranking"),
        ("--models-max 2", "--models-max has no effect without --models-dir"),
        ("--embeddings --pooling cls -ngld 1 -np 2", "--parallel, --spec-draft-ngl have no effect"),
        ("-ngld 1", "--spec-draft-ngl has no effect without a draft model"),
        ("-md d --spec-type none", "--spec-draft-model has no effect with --spec-type none"),
        ("-md d --preset qwen3.6-35b-a3b-16gb", "--spec-draft-model has no effect unless"),
        ("--spec-type none --spec-default", "--spec-type none,ngram-mod drafts nothing"),
    ],
)
def test_a_flag_that_another_overrules_gets_one_note(line, note):
    (found,) = parsed(line).notes
    assert found.startswith(note)


@pytest.mark.parametrize("drafters", ["auto", "draft-simple", "auto,ngram-mod,draft-simple"])
def test_a_draft_model_that_is_used_gets_no_note(drafters):
    assert parsed(f"-md d -ngld 1 --spec-type {drafters}").notes == []


def test_variables():
    assert given_by(
        "-c 64",
        LLAMA_ARG_CTX_SIZE="8",
        LLAMA_ARG_N_PARALLEL="2\r",
        LLAMA_ARG_CACHE_DISK="0",
        LLAMA_ARG_NO_MMAP="1",
        LLAMA_ARG_UI="off",
        LLAMA_ARG_MODEL="",
        LLAMA_ARG_CONTEXT_SHIFT="0",
    ) == {"ctx_size": 64, "parallel": 2, "cache_disk": 0, "mmap": False, "ui": False}


def test_renamed_variables_work_and_yield_to_their_new_names():
    old = {
        "LLAMA_CHAT_TEMPLATE_KWARGS": '{"enable_thinking":false}',
        "LLAMA_OFFLINE": "1",
        "LLAMA_ARG_NO_WEBUI": "1",
        "LLAMA_ARG_MODEL_DRAFT": "d.gguf",
    }
    expected = {"offline": True, "ui": False, "spec_draft_model": Path("d.gguf")}
    assert given_by("", **old) == expected | {"chat_template_kwargs": {"enable_thinking": False}}
    assert given_by("", **old, LLAMA_ARG_CHAT_TEMPLATE_KWARGS="{}") == expected
    with pytest.raises(StartupError, match=r"^LLAMA_CHAT_TEMPLATE_KWARGS"):
        parsed("", LLAMA_CHAT_TEMPLATE_KWARGS="{'a': 1}")


def test_a_drafters_file_may_be_one_of_its_repository():
    result = parsed("-hfd a/b -md MTP/head.gguf")
    assert (result.settings.draft_in_repo, result.notes) == ("MTP/head.gguf", [])


def test_old_flags_and_llama_server_s_other_variables_get_notes():
    result = parsed("-dio -cpent 512", LLAMA_CACHE="models", LLAMA_LOG_COLORS="1", LLAMA_MINE="1")
    assert result.settings == Settings()
    noted = [note.split(" has no effect: ")[0] for note in result.notes]
    assert noted == ["LLAMA_LOG_COLORS", "-dio", "-cpent"]


def test_a_bad_variable_is_named():
    with pytest.raises(StartupError, match="LLAMA_ARG_PORT 'x'"):
        parsed("", LLAMA_ARG_PORT="x")
    with pytest.raises(StartupError, match="LLAMA_ARG_MMPROJ_URL is not supported"):
        parsed("", LLAMA_ARG_MMPROJ_URL="p.gguf")
    (note,) = parsed("", LLAMA_ARG_CTX_SIZ="8").notes
    assert note.endswith("did you mean LLAMA_ARG_CTX_SIZE?")


def test_keys_from_a_variable_and_a_flag_both_count():
    assert parsed("--api-key b,c", LLAMA_API_KEY="a").settings.api_keys() == ("a", "b", "c")


def test_more_threads_than_cpus_are_pointed_out(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert parsed("-t 8").notes == []
    assert parsed("-t 8 -tb 64").notes == ["64 threads on 8 CPUs will be very slow; ask for fewer"]


def test_a_second_model_is_pointed_out():
    assert parsed("-m a.gguf -m b.gguf").notes == [
        "-m is given several times, and only the last counts"
    ]


def test_an_empty_key_is_pointed_out():
    assert parsed("--api-key ''").notes == ["an empty --api-key is no key"]


def test_a_misspelt_flag_does_not_show_its_value():
    with pytest.raises(StartupError) as error:
        parsed("--api-kye=secret")
    assert "secret" not in str(error.value)


def test_a_flag_replaces_the_model_of_a_variable():
    assert given_by("-m m", LLAMA_ARG_HF_REPO="a/b", LLAMA_ARG_HF_FILE="f") == {"model": Path("m")}


def test_a_command_can_add_flags_of_its_own():
    class Plan(Settings):
        vram: int = flag(..., "MiB.")

    plan = parse(Plan, ["--vram", "16", "-c", "64"], {}).settings
    assert (plan.vram, plan.ctx_size) == (16, 64)
    with pytest.raises(StartupError, match="--vram is required"):
        parse(Plan, [], {})


def test_a_command_notes_the_server_flags_that_it_does_not_use():
    words = ["--preset", "qwen3.6-35b-a3b-32gb", "--port", "1", "-ngl", "3"]
    devices, _, notes, *_ = parse(Devices, words, {"LLAMA_ARG_HOST": "::", "LLAMA_ARG_PORT": "2"})
    assert Settings.of(devices) == Settings(n_gpu_layers=3)
    (note,) = notes
    assert "--hf-repo, --port, --temperature" in note
    assert "--host" not in note


@pytest.mark.parametrize(
    "words, cause",
    [
        (["-m", "caf\udce9.gguf"], "-m: it is not UTF-8 text"),
        (["--chat-template-kwargs", '{"a":' * 300 + "1" + "}" * 300], "nested too deeply"),
        (["--json-schema", "[" * 100_000], "nested too deeply"),
        (["--config", "a" * 300], "neither a file nor a preset"),
    ],
)
def test_a_value_that_would_fail_later_is_refused_at_once(words, cause):
    with pytest.raises(StartupError, match=cause):
        parse(Settings, words, {})


@pytest.mark.parametrize("given", [{}, {"spec_type": "none"}, {"embeddings": True}], ids=str)
def test_finding_a_model_s_files_adds_no_note(dense_model, given):
    settings, _ = located(Settings(model=dense_model, **given))
    assert not list(notes_on_overruled(settings))
