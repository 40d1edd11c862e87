"""Encoding a speaker's history, and conditioning a model on it."""
