import base64
import csv
import itertools
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import wandb
from runs import (
    FLAGS,
    get_next_command,
    read_logged_metrics,
    read_record,
    read_run_predictions,
    run_inrole,
    write_fake_run,
)
from sklearn.decomposition import PCA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from inrole import Chatbot
from inrole.cli import main
from inrole.evaluation import figures
from inrole.evaluation.comparison import compare
from inrole.metrics import tokenize

DATA = [
    replace(d, candidates=[["no no", "a cat ?", d.turns[turn]] for turn in d.replies])
    for d in tiny.generate_dialogues(5, seed=3, turns=(2, 5), sentences=(2, 3))
]
MARKUP_TEXT = "=<script>alert(1)</script> $\\frac{$ 茶"


@pytest.fixture
def flags(backbone):
    Path("test.jsonl").write_text("".join(json.dumps(tiny.to_record(d)) + "\n" for d in DATA))
    data = [
        "--data.source",
        tiny.write_jsonl(Path("train.jsonl"), tiny.generate_dialogues(12)),
        "--data.test_source",
        "test.jsonl",
    ]
    model = ["--model.backbone", backbone(), "--model.persona_order", "given"]
    return ["--config", "persona", *model, *data, "--decoding.max_new_tokens", "4", *FLAGS]


def test_results_match_recomputed_scores(flags, load, capsys):
    main(["test", *flags])
    printed = capsys.readouterr().out
    results = read_record(0)
    assert re.search("model +wrong speaker +constant reply +echo the query +copy a sentence", printed)
    assert (
        results["signature"]["count"] == len(read_run_predictions(0))
        and results["signature"]["decoding"]["max_new_tokens"] == 4
    )
    assert (
        read_logged_metrics(0)["test/cider"] == pytest.approx(results["scores"]["cider"])
        and "hits_at_1" in results["scores"]
    )

    bot = Chatbot(load(persona_order="given"))
    replies = tiny.list_replies(DATA)
    nll = [-bot.log_prob(d.turns[turn], d.turns[:turn], d.persona) for d, turn in replies]
    rows = [json.loads(line) for line in Path("runs/version_0/scores.jsonl").read_text().splitlines()]
    assert [row["nll"] for row in rows] == pytest.approx(nll, rel=1e-4)
    words = sum(len(tokenize(d.turns[turn])) + 1 for d, turn in replies)
    assert math.log(results["scores"]["word_perplexity"]) == pytest.approx(sum(nll) / words, rel=1e-4)
    for row, (d, turn) in zip(rows, replies, strict=True):
        others = [-bot.log_prob(d.turns[turn], d.turns[:turn], other.persona) for other in DATA if other is not d]
        assert min(abs(row["wrong_speaker_nll"] - value) for value in others) < 1e-3

    main(["score", "runs/version_0/predictions.jsonl", "--json", "--train", "train.jsonl"])
    recomputed = json.loads(capsys.readouterr().out)
    assert recomputed.pop("signature")["data"] == results["signature"]["data"]
    assert recomputed == pytest.approx({name: results["scores"][name] for name in recomputed})


def test_compare_groups_seeds_by_checkpoint_recipe(flags, capsys):
    for extra_flags in (
        [],
        ["--seed_everything", "1"],
        ["--seed_everything", "2", "--model.losses.kl", "ConsistencyKL"],
    ):
        main(["fit", *flags, *extra_flags])
        main(get_next_command(capsys))
    result = compare(["runs"])
    assert [len(system.runs) for system in result.systems] == [2, 1] and "ConsistencyKL" in result.notes[-1]


def test_hf_chat_model_is_audited_in_given_order(backbone, flags, capsys):
    main(["audit", backbone("llama"), "--test-data", "test.jsonl", "--max-new-tokens", "3", "--max-dialogues", "2"])
    main(get_next_command(capsys))
    audit = json.loads(Path("runs/audit/audit.json").read_text())
    assert audit["sensitivity"]["token_kl"] > 1e-3 and audit["dialogues"] == 2
    assert Path("report.html").read_text().count("<img") == 2


def test_history_models_are_tested_on_the_same_replies(backbone, capsys):
    source = [
        "--data.source",
        tiny.write_messages(Path("log.jsonl"), tiny.generate_messages(chats=30, people=12)),
        *FLAGS,
    ]
    main(["fit", "--config", "history-pretrain", *source, "--data.epoch_batches", "8"])
    test = [
        "test",
        *get_next_command(capsys)[1:],
        *FLAGS,
        "--decoding.max_new_tokens",
        "3",
        "--data.max_replies.test",
        "15",
    ]
    main([*test, "--model.backbone", backbone(), "--config", "history-length"])
    main([*test, "--model.backbone", backbone(), "--data.max_history", "2"])
    main([*test, "--model.backbone", backbone(), "--data.history_from", "other_user"])
    main([*test, "--model.backbone", backbone("bart")])
    curve = read_record(1, "history-length")
    own_scores, truncated_scores, other_user_scores = (read_record(version)["scores"] for version in (1, 2, 3))
    assert curve["scores"][2] == pytest.approx({name: truncated_scores[name] for name in curve["scores"][2]}, rel=1e-4)
    interval = compare(["runs/version_2"]).estimates["version_2"]["perplexity"].interval
    assert curve["intervals"][2]["perplexity"] == pytest.approx(interval, rel=1e-4)
    assert own_scores["wrong_speaker_perplexity"] == pytest.approx(other_user_scores["perplexity"], rel=1e-4)
    assert own_scores["perplexity"] != pytest.approx(other_user_scores["perplexity"], rel=1e-4)
    assert all(row["reference"] not in row["own_history"] for row in read_run_predictions(1))
    assert len(compare(["runs"]).systems) == 4

    profiles = read_record(0, "profiles")
    assert sum(profiles["similarity"]["after"]) == math.comb(profiles["count"], 2)
    assert profiles["planes"]["before"] != profiles["planes"]["after"]
    assert len(list(Path("runs/version_0/media").glob("*.png"))) == 2
    main(["report", "runs"])
    assert Path("report.html").read_text().count("<img") == 3


def test_user_text_is_escaped_in_report_and_logs(flags, capsys):
    tiny.write_jsonl(Path("test.jsonl"), [tiny.Dialogue([MARKUP_TEXT, "a"], [MARKUP_TEXT, MARKUP_TEXT])])
    main(["test", *flags, "--config", "audit"])
    main(["report", f"{MARKUP_TEXT[1:]}=runs"])
    page = Path("report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search("""(src|href)="(?!data:|#)""", page)
    for figure in re.findall(r"base64,([^\"]+)", page):
        assert b"<script" not in base64.b64decode(figure) and b"&lt;script" in base64.b64decode(figure)
    with Path("runs/version_0/media/test-replies-0.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1][1] == "'" + MARKUP_TEXT
    with pytest.raises(SystemExit):
        main(["report", write_fake_run("a", 0.5), "--out", "report.html"])
    assert Path("report.html").read_text() == page


def test_tensorboard_gets_tables_and_figures(flags):
    main(
        [
            "test",
            *flags,
            "--config",
            "audit",
            "--trainer.logger",
            "{class_path: TensorBoardLogger, init_args: {save_dir: tb}}",
        ]
    )
    tags = EventAccumulator("tb/version_0").Reload().Tags()
    assert (
        "test/bleu1" in tags["scalars"] and "audit/token_kl" in tags["images"] and "test/replies" in tags["tensors"][0]
    )


def test_wandb_gets_scalars_tables_and_figures_offline(flags, monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    run_inrole("test", *flags, "--config", "audit", "--config", "wandb")
    [run] = Path("runs/wandb").glob("offline-run-*")
    assert b"test/perplexity" in next(run.glob("*.wandb")).read_bytes() and len(list(run.rglob("*.png"))) == 2
    table = json.loads(next(run.rglob("*.table.json")).read_text())
    assert table["columns"][-1] == "model" and {row[2] for row in table["data"]} == {
        d.turns[t] for d, t in tiny.list_replies(DATA)
    }
    assert len(list(Path("runs").rglob("version_0/results.json"))) == 1


def test_wandb_login_error_prints_one_message(flags, monkeypatch, capsys):
    def raise_usage_error(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", raise_usage_error)
    with pytest.raises(SystemExit):
        main(["test", *flags, "--config", "wandb"])
    assert "wandb login" in capsys.readouterr().err


def test_figure_data_matches_references():
    vectors = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
    expected = PCA(2).fit_transform(vectors.numpy())
    assert abs(figures.project_pca(vectors).numpy()) == pytest.approx(abs(expected), abs=1e-4)
    cosines = [float(torch.cosine_similarity(a, b, 0)) for a, b in itertools.combinations(vectors, 2)]
    assert figures.compute_similarity_histogram(vectors).tolist() == np.histogram(cosines, 100, (-1, 1))[0].tolist()
    figure = figures.sample_replies([["query", "model"], ["what ?", MARKUP_TEXT]])
    assert figure._repr_png_().startswith(b"\x89PNG") and "茶" in figure.render_image("svg").decode()
