"""History to prompt, model output to events, and the grammars between them."""
