"""Benchmark inrole against its peers: `python benchmarks/run.py NAME [--json]`. A ratio above 1 favours inrole."""

import argparse
import importlib
import json
from pathlib import Path
from tempfile import TemporaryDirectory

lazy from measure import silence_logging

BENCHMARKS = (
    "train",
    "evaluate",
    "chat",
    "pretrain",
    "matching",
    "history",
    "replies",
    "voice",
    "me",
    "serve",
    "judge",
    "redaction",
    "scale",
    "commands",
    "shapes",
    "classes",
    "gpu",
    "wide",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object, last")
    parser.add_argument("--data", help="by default persona-chat for train and evaluate, and chitchat for the others")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal model")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds, after one that warms up")
    parser.add_argument("--seed", type=int, default=0, help="picks the data, and seeds training")
    parser.add_argument("--micro-batch", type=int, default=4, help="rows per micro-batch, in the paper's layout")
    parser.add_argument("--only", nargs="+", help="the parts to run, if not all")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="for pretrain")
    parser.add_argument(
        "--replies", type=int, default=2000, help="the number of training replies, for history and voice"
    )
    parser.add_argument(
        "--dialogues", type=int, nargs=2, default=(1000, 200), help="to train on and to score, for replies"
    )
    parser.add_argument("--directory", type=Path, help="keeps the trained models for another run")
    parser.add_argument("--size", type=float, default=1.0, help="scales the dialogues of evaluate and of train's epoch")
    parser.add_argument("--messages", type=int, default=20_000_000, help="the size of scale's log")
    parser.add_argument("--compile", action="store_true", help="shapes also times a step under torch.compile")
    parser.add_argument("--tune", action="store_true", help="score other users or replies than the reported ones")
    options, flags = parser.parse_known_args()
    if flags and options.name not in ("matching", "history", "replies", "voice", "me"):  # passed on to `inrole fit`
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    options.flags = flags
    options.device = "cpu"

    benchmark = importlib.import_module(options.name)
    silence_logging()
    with TemporaryDirectory() as temporary_directory:
        options.directory = options.directory or Path(temporary_directory)
        options.directory.mkdir(exist_ok=True)
        result = benchmark.run_benchmark(options)
    if options.json:
        print(json.dumps(result))
    else:
        for label, value in (result["figures"] | result["ratios"]).items():
            print(f"{label:48}{value:9.3g}")


if __name__ == "__main__":
    main()
