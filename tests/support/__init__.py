"""Test models, and a real server to talk to."""
