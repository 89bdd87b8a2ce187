"""From messages to prompt text, through any chat template."""
