"""Running the CLI, and reading what a run left."""

import csv
import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import tiny
import torch

from inrole.evaluation import records
from inrole.evaluation.scoring import Scorer, Scoring
from inrole.models import Decoding
from inrole.models.inputs.batch import Example

FLAGS = [
    *("--trainer.max_epochs", "1", "--trainer.log_every_n_steps", "1", "--trainer.accelerator", "cpu"),
    *("--trainer.logger", "{class_path: CSVLogger, init_args: {save_dir: runs, name: ''}}"),
]


def read_logged_metrics(version):
    with Path(f"runs/version_{version}/metrics.csv").open() as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def read_run_predictions(version):
    return [json.loads(line) for line in Path(f"runs/version_{version}/predictions.jsonl").read_text().splitlines()]


def read_record(version, kind="results"):
    return json.loads(Path(f"runs/version_{version}/{kind}.json").read_text())


def get_next_command(capsys):
    """The arguments of the command that was printed last."""
    return shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]


def run_inrole(*args):
    result = subprocess.run(
        [sys.executable, "-m", "inrole", *args],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_fake_run(
    directory, skill, seed=0, data=0, users=0, tokens=1, tokenisation="words", num_beams=1, mark="", **recipe
):
    """The files of a test, for a model that says each word of the true reply with the chance `skill`."""
    rng, scorer, rows = random.Random(directory), Scorer(Scoring(tokenisation)), []
    for i, d in enumerate(tiny.generate_dialogues(20, data, turns=(6, 6))):
        for turn in d.replies:
            said = " ".join([mark, *(word if rng.random() < skill else "x" for word in d.turns[turn].split())])
            example = Example(
                i, turn, d.persona, *d.turns[turn - 1 : turn + 1], author=f"p{i % users}" if users else None
            )
            rows.append(example.with_prediction(said.strip()))
    scores = scorer(rows)
    words = torch.tensor([len(row["reference"].split()) + 1.0 for row in rows], dtype=torch.float64)
    scores.columns |= {"nll": words * (4 - skill), "words": words, "tokens": words * tokens}
    records.write_rows(Path(directory, "predictions.jsonl"), rows)
    records.write_rows(Path(directory, "scores.jsonl"), records.iter_score_rows(rows, scores))
    results = {"signature": scorer.build_signature(rows, Decoding(num_beams=num_beams)), "scores": scores.summary()}
    results |= {"recipe": recipe | {"seed": seed}, "shown": {}, "floors": scorer.score_trivial_baselines(rows)}
    files = {name: f"{name}.jsonl" for name in ("predictions", "scores")}
    records.write_record(Path(directory, "results.json"), "results", results | {"files": files})
    return directory
