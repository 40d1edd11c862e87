"""The recipe `me` after a fixed time, for the speaker of `chitchat` with the fifth most replies."""

from argparse import Namespace
from typing import Any

from measure import fit_or_load, resolve_corpus, run_test

from inrole import configs
from inrole.datamodules import HistoryDataModule
from inrole.evaluation.scoring import Scoring

SPEAKER_RANK = 5
TRAINING_MINUTES = 30
REPORTED_SCORES = ("perplexity", "hits_at_1", "hits_at_1_summed", "repeat_free", "copied_long", "length")


def get_data_settings(options: Namespace) -> dict[str, Any]:
    source = resolve_corpus(options, "chitchat")
    reply_counts = HistoryDataModule(source, val_fraction=0, test_fraction=0).count_training_authors()
    speaker, _ = reply_counts.most_common(SPEAKER_RANK)[-1]
    return {"source": source, "me": speaker}


def run_benchmark(options: Namespace) -> dict[str, Any]:
    settings = get_data_settings(options)
    path = fit_or_load("me", "me", options, data=settings, trainer={"max_time": {"minutes": TRAINING_MINUTES}})
    recipe = configs.read_config("me")
    data = HistoryDataModule(**recipe["data"]["init_args"] | settings)
    scores = run_test(path, data, recipe["decoding"], Scoring(wrong_speaker=False), options)
    return {"ratios": {}, "figures": {name: scores[name] for name in REPORTED_SCORES}}
