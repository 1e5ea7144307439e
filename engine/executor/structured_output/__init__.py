"""Structured output and thinking budgets, on rank 0. llguidance is imported when a request first needs it."""
