"""Embeddings in OpenAI's form, rerank in Cohere's and Jina's, and scores in vLLM's."""
