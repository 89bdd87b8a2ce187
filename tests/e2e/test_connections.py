"""What the server makes of connections, below the level of a request."""

import json

import pytest

from slotwise.protocols import limits


@pytest.mark.parametrize("late", [1, 2, 3])
def test_a_body_is_not_taken_for_a_head_whose_last_bytes_come_with_it(hybrid, late):
    body = json.dumps({"content": "x", "padding": " " * limits.HEAD_BYTES}).encode()
    head = b"POST /tokenize HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
    with hybrid.connect() as sock:
        sock.sendall(head[:-late])
        hybrid.post("/tokenize", content="x")  # by its end, the server has read those bytes
        sock.sendall(head[-late:] + body)
        assert sock.recv(12) == b"HTTP/1.1 200"
