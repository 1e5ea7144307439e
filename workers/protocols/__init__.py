"""A folder for each protocol: it reads a body into a `Job`, and writes deltas out."""
