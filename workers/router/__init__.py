"""The router: the one endpoint that clients dial. It never parses a request or a chunk."""
