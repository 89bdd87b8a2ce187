"""compose.yaml, as Docker Compose itself reads it. COMPOSE names the program."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_service_is_valid_and_published_on_loopback_alone():
    compose = shlex.split(os.environ.get("COMPOSE", "docker compose"))
    command = [*compose, "--profile", "*", "config", "--format", "json"]
    variables = os.environ | {"CUDA_ARCHITECTURES": "89"}
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=variables))["services"]
    stages = re.findall(r"^FROM .* AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert {services[name]["build"]["target"] for name in ("cpu", "cuda", "vulkan")} <= set(stages)
    assert services["cuda"]["build"]["args"]["CUDA_ARCHITECTURES"] == "89"
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
