import subprocess

import pytest

from slotwise.cli.commands import completion, serve


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("qu", ["quantize"]),
        ("--ctx-s", ["--ctx-size"]),
        ("-m x -ctk bf", ["bf16"]),
        ("mtp g", ["graft"]),
        ("quantize --allow", ["--allow-requantize"]),
        ("bench -o js", ["json", "jsonl"]),
        ("-m mod", []),  # which leaves it to the shell's file names
    ],
)
def test_bash_completes_commands_flags_and_values(capsys, line, expected):
    completion.run(["bash"])
    script = capsys.readouterr().out
    script += f"COMP_WORDS=(slotwise {line}); COMP_CWORD={len(line.split())}\n"
    script += '_slotwise; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=script, text=True).split() == expected


def test_llama_servers_flag_prints_the_same_script(capsys):
    completion.run(["bash"])
    script = capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        serve.run(["--completion-bash"])
    assert capsys.readouterr().out == script
