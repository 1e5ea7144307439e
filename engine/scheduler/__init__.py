"""The scheduler: which tokens run in each step, and each request's event log. Only `__main__` does I/O."""
