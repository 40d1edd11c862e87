"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
