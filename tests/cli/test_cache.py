from slotwise.cli.commands import cache
from tests.support.server import Server


def test_the_prompt_cache_is_shown_by_model_and_cleared(dense_model, tmp_path, capsys):
    def run(*words):
        assert cache.run([*map(str, words)]) == 0
        return capsys.readouterr().out

    where = ["--cache-dir", folder := tmp_path / "prompts"]
    assert run(*where).startswith("0.0 MiB")
    with Server(dense_model, "-c", 1024, *where) as server:
        server.post("/completion", prompt=list(range(3, 203)) * 3, n_predict=1)
        server.stop()
    (folder / "notes.txt").touch()
    name, _, _, tokens, *_ = run(*where).splitlines()[1].split()
    assert (name, tokens) == ("dense.gguf", "600")
    run("clear", "another", *where)
    assert "dense.gguf" in run(*where)
    run("clear", *where)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
