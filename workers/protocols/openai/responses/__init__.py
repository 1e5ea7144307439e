"""OpenAI's Responses API. Nothing is stored: each request brings its whole history."""
