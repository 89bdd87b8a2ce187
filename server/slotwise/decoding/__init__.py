"""Logits to tokens: sampling, constraints, reasoning budgets, stops and drafts."""
