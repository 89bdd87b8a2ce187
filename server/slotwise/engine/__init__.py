"""The scheduler, the step loop, the worker process and its client."""
