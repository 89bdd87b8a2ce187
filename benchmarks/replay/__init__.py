"""Recorded coding agents, played to a server. docs/simulation.md has the method and its limits."""
