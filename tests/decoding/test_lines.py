import pytest

from slotwise.core.sampling import Lines
from slotwise.decoding import stops


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a\n  b\n c\n  d", "a\n  b\n "),
        ("a\n  b\n\n  c", "a\n  b\n"),
        ("a\n\t\tb\r\n  \n  c", None),
        ("first line", None),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_line_that_is_indented_too_little_ends_the_reply(text, kept, size):
    limits, found = stops.LineLimits(Lines(min_indent=2)), ""
    while text[len(found) :] and not limits.reached:
        found += limits.feed(text[len(found) : len(found) + size])
    assert (found, limits.reached) == (kept or text, kept is not None)


def test_past_the_deadline_the_line_is_finished(monkeypatch):
    monkeypatch.setattr(stops.time, "monotonic", iter([5.0, 5.5, 7.0, 8.0]).__next__)
    limits = stops.LineLimits(Lines(seconds=1.0))
    fed = [limits.feed(piece) for piece in ("a", "\n", "b", "c\nd")]
    monkeypatch.undo()
    assert (fed, limits.reached) == (["a", "\n", "b", "c\n"], True)
