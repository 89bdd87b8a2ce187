"""The race against llama-server. `python -m benchmarks --list` describes each workload."""
