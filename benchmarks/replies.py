"""The quality of the recipe `persona`'s replies, against greedy decoding and against training with only the NLL.

Both models train for one pass over the same dialogues, and are scored on Persona-Chat's validation split.
"""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from measure import fit_or_load, is_selected, run_test
from persona_chat import read_records

from inrole import configs
from inrole.datamodules import PersonaDataModule
from inrole.evaluation.scoring import Scoring

# The configs of each part's training, and of its decoding.
PARTS = {
    "default": ("persona", "persona"),
    "greedy": ("persona", "nll-only"),
    "nll_only": ("persona nll-only", "nll-only"),
}
# Two dialogues a step. With the recipe's batches, 1,000 dialogues would be only 120 steps.
SHORT_RUN = {"model": {"lr": 1.5e-4}, "data": {"batch_tokens": None, "batch_replies": 16}}
GOAL_SCORES = ("hits_at_1", "f1", "repeat_free")
REPORTED_SCORES = (*GOAL_SCORES, "perplexity", "distinct2", "bleu1", "p_f1", "length")


def _write_records(path: Path, records: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def run_benchmark(options: Namespace) -> dict[str, Any]:
    training_count, scored_count = options.dialogues
    training_records, scored_records = read_records(options)
    source = _write_records(options.directory / "train.jsonl", training_records)
    test_source = _write_records(options.directory / "scored.jsonl", scored_records[:scored_count])
    data = {"source": source, "test_source": test_source, "max_dialogues": training_count}
    model = {"backbone": options.model} | SHORT_RUN["model"]
    figures = {}
    for name, (recipe, decoding_config) in PARTS.items():
        if not is_selected(options, name):
            continue
        path = fit_or_load(recipe.replace(" ", "-"), recipe, options, model=model, data=data | SHORT_RUN["data"])
        decoding = configs.read_config(decoding_config)["decoding"]
        scoring = Scoring(wrong_speaker=False, candidates=name == "default")
        scores = run_test(path, PersonaDataModule(**data), decoding, scoring, options)
        figures |= {f"{name}/{score}": scores[score] for score in REPORTED_SCORES if score in scores}
        print(figures, file=sys.stderr)
    ratios = {score: figures[f"default/{score}"] for score in GOAL_SCORES if f"default/{score}" in figures}
    return {"ratios": ratios, "figures": figures}
