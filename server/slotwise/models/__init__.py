"""Find, download and convert a model, and plan its memory."""
