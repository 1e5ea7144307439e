"""The `generate` route, which the Python API and plain ZeroMQ clients use."""
