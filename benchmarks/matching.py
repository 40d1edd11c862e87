"""Speaker identification from profile vectors: recall@1 among users held out from pre-training, against TF-IDF.

Of the users with 50 or more replies, in order of appearance, every second one is held out. A probe is their last 10
replies, and their gallery entry their last 20 from conversations that the probe does not include.

`--tune` leaves those out altogether and scores every second one of the rest, with six probes each.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from measure import fit_recipe, resolve_corpus, time_with_result
from sklearn.feature_extraction.text import TfidfVectorizer

from inrole.datamodules import ContrastiveDataModule
from inrole.metrics import match_ranks

Trial = list[tuple[list[str], list[str]]]


def _build_trial(data: ContrastiveDataModule, users: np.ndarray, probe_index: int) -> Trial:
    timeline = data.get_timeline("test")
    conversation = data.turns.conversation
    trial = []
    for replies in map(timeline.get_replies, users):
        probe_end = len(replies) - probe_index * (len(replies) - 10) // 6
        probe = replies[:probe_end][-10:]
        gallery = replies[~np.isin(conversation[replies], conversation[probe])][-20:]
        if len(gallery) == 20:
            trial.append((data.turns.get_texts(probe), data.turns.get_texts(gallery)))
    return trial


def _encode_tfidf(histories: list[list[str]]) -> torch.Tensor:
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(2, 4), lowercase=False, sublinear_tf=True)
    return torch.from_numpy(vectorizer.fit_transform("\n".join(history) for history in histories).toarray())


def _compute_recall(encode: Callable[[list[list[str]]], torch.Tensor], trials: list[Trial]) -> float:
    ranks = []
    for trial in trials:
        vectors = encode([history for pair in trial for history in pair])
        ranks.append(match_ranks(vectors[::2], vectors[1::2]))
    return float((torch.cat(ranks) == 1).float().mean())


def run_benchmark(options: Namespace) -> dict[str, Any]:
    source = resolve_corpus(options, "chitchat")
    data = ContrastiveDataModule(source, val_fraction=0, test_fraction=0)
    active_users = np.flatnonzero(np.diff(data.get_timeline("test").offsets) >= 50)
    scored_users = active_users[1::4] if options.tune else active_users[::2]
    trials = [_build_trial(data, scored_users, probe_index) for probe_index in range(6 if options.tune else 1)]
    held_out_users = [data.authors[user] for user in {*active_users[::2], *scored_users}]

    settings = {"source": source, "val_fraction": 0, "test_fraction": 0, "ignore_speakers": held_out_users}
    seconds, fitted = time_with_result(lambda: fit_recipe("history-pretrain", options, data=settings))
    recall = _compute_recall(fitted.model.encoder.profile_vectors, trials)
    tfidf_recall = _compute_recall(_encode_tfidf, trials)
    figures = {"recall_at_1": recall, "tfidf": tfidf_recall, "users": len(trials[0]), "training_seconds": seconds}
    return {"ratios": {"recall_vs_tfidf": recall / tfidf_recall}, "figures": figures}
