"""Readers for chat apps' exports. Each yields the users' messages, and counts all other entries as dropped."""
