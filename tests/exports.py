"""Writing a message log in the export formats of chat apps."""

import json
import zipfile
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path


def _group_by_conversation(log):
    conversations = defaultdict(list)
    for message in log:
        conversations[message["conversation"]].append(message)
    return conversations


def write_whatsapp_export(log, output_directory, names=None):
    """Write one zip archive per chat, as iOS does, and return the directory's path.

    Args:
        log: Messages whose `time` is in seconds.
        output_directory: The directory to create.
        names: Display names by author.
    """
    Path(output_directory).mkdir()
    for name, messages in _group_by_conversation(log).items():
        lines = [
            f"[{datetime.fromtimestamp(m['time'], UTC):%d.%m.%y, %H:%M:%S}] "
            f"{(names or {}).get(m['author'], m['author'])}: {m['text']}\r\n"
            for m in messages
        ]
        with zipfile.ZipFile(f"{output_directory}/WhatsApp Chat - {name}.zip", "w") as archive:
            archive.writestr("_chat.txt", "".join(lines))
    return str(output_directory)


def write_telegram_export(log, path, owner=None):
    """Write a Telegram account export, and return its path.

    Args:
        log: Messages whose `time` is in seconds.
        path: The JSON file to write.
        owner: The author whom the export names as the account's owner.
    """
    user_ids = {author: index for index, author in enumerate(dict.fromkeys(m["author"] for m in log), 1)}
    chat_list = []
    for chat_id, messages in enumerate(_group_by_conversation(log).values(), 900):
        entries = [
            {
                "id": index,
                "type": "message",
                "date_unixtime": str(message["time"]),
                "text": message["text"],
                "from": message["author"],
                "from_id": f"user{user_ids[message['author']]}",
            }
            for index, message in enumerate(messages)
        ]
        chat_list.append({"name": f"chat {chat_id}", "type": "personal_chat", "id": chat_id, "messages": entries})
    account = {"personal_information": {"user_id": user_ids[owner]}} if owner else {}
    Path(path).write_text(json.dumps(account | {"chats": {"list": chat_list}}))
    return str(path)
