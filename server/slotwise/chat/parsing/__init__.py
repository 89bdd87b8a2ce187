"""From a model's output to reasoning, text and tool calls, as it streams."""
