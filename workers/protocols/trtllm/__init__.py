"""Users' TensorRT-LLM post-processors, which the `generate` route runs."""
