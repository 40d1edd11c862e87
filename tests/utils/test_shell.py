import io
from pathlib import Path

import pytest

from inrole import Chatbot
from inrole.cli import terminal
from inrole.utils import shell


@pytest.mark.parametrize("name", [r"C:\Users\ana\persona.txt", r"C:\Users\o'neil\my persona.txt"])
def test_persona_file_keeps_backslashes(load, monkeypatch, name):
    Path(name).write_text("i sing\nmy pin is 4821\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(f'/persona-file {name}\n/persona -\n/persona-file "{name}"\n'))
    chat = Chatbot(load()).chat()
    terminal.run_chat(chat, mask_private=True)
    assert chat.identity.persona == ["i sing", "my pin is [SECRET]"]


def test_arguments_are_split_with_quotes_and_escaped_spaces():
    assert shell.split_arguments(r"C:\chats\log.csv 'Ana K.' #1") == [r"C:\chats\log.csv", "Ana K.", "#1"]
    assert shell.split_arguments(r"my\ chats/log.csv Ana") == ["my chats/log.csv", "Ana"]


def test_commands_are_quoted_for_the_platform(monkeypatch):
    args = ["inrole", r"runs\version_0\best.ckpt", "my chats\\", "a&b", '["Ana"]']
    assert shell.format_command(*args) == r"""inrole 'runs\version_0\best.ckpt' 'my chats\' 'a&b' '["Ana"]'"""
    monkeypatch.setattr(shell, "IS_WINDOWS", True)
    assert shell.format_command(*args) == r'inrole runs\version_0\best.ckpt "my chats\\" "a&b" "[\"Ana\"]"'
