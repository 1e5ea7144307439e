"""Guesses at the next tokens. A draft is kept only if the model draws that very token, so it changes speed alone."""
