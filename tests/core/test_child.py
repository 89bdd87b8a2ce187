from slotwise.core import child

SLOW_TO_EXIT = """
import atexit, time
from pathlib import Path
from slotwise.core import child

def work(path):
    atexit.register(Path(path).touch)
    atexit.register(time.sleep, 0.3)
    return "done"

child.answer(work)
"""


def test_a_child_that_has_answered_ends_undisturbed(tmp_path, monkeypatch, capfd):
    (tmp_path / "slow_to_exit.py").write_text(SLOW_TO_EXIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert child.call("slow_to_exit", tmp_path / "tidied") == "done"
    assert (tmp_path / "tidied").exists()
    assert capfd.readouterr().err == ""
