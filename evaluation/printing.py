"""Escaping of untrusted text for a terminal."""


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, except the newline and the joiners that emoji and some scripts need."""
    return "".join(char if char.isprintable() or char in "\n\u200c\u200d" else repr(char)[1:-1] for char in text)
