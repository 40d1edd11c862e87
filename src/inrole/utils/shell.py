"""Formatting and splitting command lines, for POSIX shells and for Windows."""

import os
import re
import shlex
from pathlib import PurePath

IS_WINDOWS = os.name == "nt"


def format_command(*args: str | PurePath) -> str:
    """A command line that the user's shell splits into `args`."""
    return " ".join(map(_quote_for_windows if IS_WINDOWS else shlex.quote, map(str, args)))


def _quote_for_windows(arg: str) -> str:
    """`subprocess.list2cmdline` would leave `&`, `(` and `,` unquoted, which cmd and PowerShell interpret."""
    if re.fullmatch(r"[\w.:/\\+-]+", arg):
        return arg
    escaped = re.sub(r'(\\*)("|\Z)', lambda match: 2 * match[1] + ('\\"' if match[2] else ""), arg)
    return f'"{escaped}"'


def split_arguments(text: str) -> list[str]:
    r"""Split `text` as a shell does, but keep the backslashes of a path such as `C:\Users`."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if IS_WINDOWS or not re.search(r"\\[ '\"()&]", text):
        lexer.escape = ""
    return list(lexer)
