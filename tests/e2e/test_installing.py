"""The built wheel holds all that the command needs, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.server import Server

ROOT = Path(__file__).parents[2]


def test_the_wheel_serves_with_its_presets_templates_and_page(dense_model, tmp_path, monkeypatch):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    shutil.unpack_archive(*tmp_path.glob("*.whl"), site, "zip")
    # A mark that only the wheel's copy has shows that the checkout is not what runs.
    template = site / "slotwise" / "templates" / "chatml.jinja"
    template.write_text(f"Installed. {template.read_text()}")
    monkeypatch.chdir(tmp_path)
    flags = ["--preset", "qwen3.6-35b-a3b-32gb", "-c", 256, "--chat-template", "chatml"]
    with Server(dense_model, *flags, env={"PYTHONPATH": str(site)}) as server:
        props = server.http.get("/props").json()
        assert props["chat_template"].startswith("Installed. ")
        assert props["default_generation_settings"]["params"]["temperature"] == 0.7
        assert server.http.get("/").headers["content-type"].startswith("text/html")
        assert server.http.get("/static/vendor/dompurify/purify.es.mjs").status_code == 200
        assert server.post("/v1/completions", prompt="a", max_tokens=4)["choices"][0]["text"]
