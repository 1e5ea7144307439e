"""The KV cache as the scheduler sees it: who holds which blocks, and which prefixes they cache. See `manager`."""
