"""The `VllmEngine` service's requests and responses. Importing any of it needs the `grpc` extra."""
