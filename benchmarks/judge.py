"""How often an NLI judge agrees with Dialogue NLI. `--data` is a file of `reply</s>sentence</s>label` lines."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from measure import SHARED_DATA_DIRECTORY

from inrole.datamodules.readers.files import open_decompressed
from inrole.models.judges import DEFAULT_JUDGE, NliJudge

LABELS = {"positive": 1, "neutral": 0, "negative": -1}


def run_benchmark(options: Namespace) -> dict[str, Any]:
    path = Path(options.data or SHARED_DATA_DIRECTORY / "dnli" / f"{'train' if options.tune else 'valid'}.txt.gz")
    with open_decompressed(path) as file:
        replies, sentences, labels = zip(*(line.decode().strip().split("</s>") for line in file), strict=True)
    targets = torch.tensor([LABELS[label] for label in labels])
    figures = {"pairs": float(len(labels))}
    for name in options.only or [DEFAULT_JUDGE]:
        is_correct = (NliJudge(name)(replies, sentences) == targets).float()
        figures[f"{name} accuracy"] = float(is_correct.mean())
        figures |= {
            f"{name} recall of {label}": float(is_correct[targets == value].mean()) for label, value in LABELS.items()
        }
    return {"ratios": {}, "figures": figures}
