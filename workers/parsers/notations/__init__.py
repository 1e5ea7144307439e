"""The ways to write a call's arguments. Each is read into JSON as it comes, and has a grammar for forced calls."""
