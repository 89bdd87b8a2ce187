"""Grammars for calls and answers, as text. They speak of bytes, so they fit any vocabulary."""
