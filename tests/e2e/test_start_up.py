"""A server that cannot start says why, in one line."""

import socket

import pytest

from tests.support.server import Server


def complaint(model, *flags):
    with Server(model, "-c", 512, *flags, wait=False) as server:
        assert server.exit_code() == 1
        (line,) = server.log.splitlines()
        return line


@pytest.mark.parametrize("damage", ["missing", "truncated", "foreign"])
def test_a_bad_model_file(dense_model, tmp_path, damage):
    path, whole = tmp_path / "bad.gguf", dense_model.read_bytes()
    if damage != "missing":
        path.write_bytes(whole[:-1000] if damage == "truncated" else b"<html>" + whole)
    assert "bad.gguf" in complaint(path)


def test_a_busy_port(dense_model):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"127.0.0.1:{port} is already in use" in complaint(dense_model, "--port", port)


def test_a_certificate_that_is_none(dense_model, tmp_path):
    pem = tmp_path / "bad.pem"
    pem.write_text("hello")
    assert "bad.pem" in complaint(dense_model, "--ssl-key-file", pem, "--ssl-cert-file", pem)
