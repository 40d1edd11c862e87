"""Decoding: settings, prefill, search and streaming."""
