"""The images that the Dockerfile starts from, made without a registry. Needs root."""

import shutil
import subprocess
import tempfile
from pathlib import Path

NAME = "localhost/slotwise-base"
LOCAL_AUTHORITIES = Path("/usr/local/share/ca-certificates")  # as of a proxy for packages
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*words):
    done = subprocess.run(["buildah", *map(str, words)], stdout=subprocess.PIPE, check=True)
    return done.stdout.decode().strip()


def debian():
    """Debian 13 from debootstrap, trusting the authorities that this machine does."""
    if NAME in buildah("images", "--format", "{{.Name}}").split():
        return NAME
    container = buildah("from", "scratch")
    try:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder) / "root"
            packages = ["--variant=minbase", "--include=ca-certificates"]
            subprocess.run(["debootstrap", *packages, "trixie", root], check=True)
            shutil.rmtree(root / "var/cache/apt/archives")
            for authority in LOCAL_AUTHORITIES.glob("*.crt"):
                shutil.copy(authority, root / LOCAL_AUTHORITIES.relative_to("/"))
            subprocess.run(["chroot", root, "update-ca-certificates"], check=True)
            buildah("copy", container, root, "/")
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = [path, f"PIP_CERT={BUNDLE}", f"SSL_CERT_FILE={BUNDLE}"]
        buildah("config", *(f"--env={each}" for each in variables), container)
        buildah("commit", "--format=docker", container, NAME)
    finally:
        buildah("rm", container)
    return NAME


def micromamba():
    """An image with nothing but this machine's micromamba."""
    program, name = shutil.which("micromamba"), "localhost/slotwise-micromamba"
    assert program, "install micromamba"
    container = buildah("from", "scratch")
    buildah("copy", container, Path(program).resolve(), "/bin/micromamba")
    buildah("commit", "--rm", "--format=docker", container, name)
    return name
