"""llama-server's own wire formats."""
