"""The time and the peak memory of every command, each in a new process and so with its start-up. No peer."""

import json
import os
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openpyxl
from measure import resolve_corpus

RUN_DIRECTORY = "runs/lightning_logs/version_{}"
BEST_CHECKPOINT = f"{RUN_DIRECTORY.format(0)}/checkpoints/best.ckpt"
TRAINED_FLAGS = f"--config {RUN_DIRECTORY.format(0)}/config.yaml --ckpt_path {BEST_CHECKPOINT}"
ONE_BATCH_FLAGS = "--trainer.limit_val_batches 1 --trainer.limit_test_batches 1 --trainer.limit_predict_batches 1"
LARGE_ROW_COUNT = 200_000


def _build_commands(options: Namespace) -> dict[str, str]:
    personas, chats = (shlex.quote(resolve_corpus(options, name)) for name in ("persona-chat", "chitchat"))
    small_flags = f"--data.max_dialogues 4 --data.batch_tokens 512 --decoding.max_new_tokens 16 {ONE_BATCH_FLAGS}"
    model = shlex.quote(options.model)
    messages = "messages/messages.parquet"
    return {
        "help": "--help",
        "config": "config persona",
        "import_dialogues": f"import {personas} --out dialogues",
        "import_messages": f"import {chats} --out messages",
        "fit": f"fit --config persona --model.backbone {model} --data.source {personas} {small_flags}",
        "test": f"test {TRAINED_FLAGS}",
        "validate": f"validate {TRAINED_FLAGS}",
        "predict": f"predict {TRAINED_FLAGS}",
        "fit_stage_1": f"fit --config history-pretrain --data.source {messages} --trainer.max_steps 10",
        "fit_baseline": f"fit --config dhap --data.source {messages} --trainer.max_steps 2 {ONE_BATCH_FLAGS}",
        "audit": f"audit {BEST_CHECKPOINT} --data {personas} --max-dialogues 1 --max-orders 4 --max-new-tokens 16",
        "score_small": f"score {RUN_DIRECTORY.format(1)}/predictions.jsonl",
        "score_large": "score large.jsonl",
        "compare": f"compare {RUN_DIRECTORY.format(1)}",
        "report": "report runs",
        "sheets": f"sheets {RUN_DIRECTORY.format(1)} --out study --samples 10",
        "ratings": "ratings study",
        "export": f"export {BEST_CHECKPOINT} --out bot",
        "chat": "chat bot --greedy --max-new-tokens 16",
    }


def _write_large_predictions(directory: Path) -> None:
    rows = (directory / RUN_DIRECTORY.format(1) / "predictions.jsonl").read_text("utf-8").splitlines()
    with (directory / "large.jsonl").open("w") as file:
        for index in range(LARGE_ROW_COUNT):
            row = json.loads(rows[index % len(rows)])
            print(json.dumps(row | {key: f"{row[key]} {index}" for key in ("prediction", "reference")}), file=file)


def _fill_rating_sheets(directory: Path) -> None:
    for path in (directory / "study/sheets").iterdir():
        workbook = openpyxl.load_workbook(path)
        for sheet in workbook:
            for rule in sheet.data_validations.dataValidation:
                for cell_range in rule.sqref.ranges:
                    for row, column in cell_range.cells:
                        sheet.cell(row, column, 1 + row % 2)
        workbook.save(path)


def run_benchmark(options: Namespace) -> dict[str, Any]:
    figures = {}
    with TemporaryDirectory() as directory:
        environment = os.environ | {"INROLE_CACHE": f"{directory}/cache"}
        stdin_path = Path(directory, "stdin.txt")
        stdin_path.write_text("hello , how are you ?\n")
        for name, command in _build_commands(options).items():
            if name == "score_large":
                _write_large_predictions(Path(directory))
            elif name == "ratings":
                _fill_rating_sheets(Path(directory))
            # A child's peak RSS includes its parent's, so a small process starts it.
            args = [sys.executable, "-S", "-c", _TIMER_SCRIPT, sys.executable, "-m", "inrole", *shlex.split(command)]
            with stdin_path.open() as stdin:
                process = subprocess.run(
                    args, cwd=directory, env=environment, stdin=stdin, capture_output=True, text=True
                )
            assert not process.returncode, process.stderr
            seconds, cpu_seconds, peak_gib = map(float, process.stdout.split()[-3:])
            figures |= {f"{name}_seconds": seconds, f"{name}_gib": peak_gib}
            print(f"{name:20}{seconds:7.2f} s{cpu_seconds:7.2f} s of CPU{peak_gib:7.2f} GiB", file=sys.stderr)
    return {"ratios": {}, "figures": figures}


_TIMER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("", time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)
sys.exit(exit_code)
"""
