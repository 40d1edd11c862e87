import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import write_fake_run
from scipy import stats

from inrole.cli import main
from inrole.evaluation.comparison import compare
from inrole.evaluation.statistics import Bootstrap
from inrole.evaluation.tables import Table
from inrole.metrics import Scores


def make_scores(**columns):
    count = len(next(iter(columns.values())))
    return Scores(
        {name: torch.tensor(np.array(values, float)) for name, values in ({"examples": [1] * count} | columns).items()}
    )


def test_p_value_and_interval_match_scipy_on_dialogue_means():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(50), 6)
    first_values, second_values = (rng.normal(size=50).repeat(6) + rng.normal(size=300) / 9 for _ in range(2))
    first, other = (Bootstrap([make_scores(f1=side)], groups, 4000) for side in (first_values, second_values))
    means = [side.reshape(50, 6).mean(1) for side in (first_values, second_values)]
    assert first.compute_p_value(other, "f1") == pytest.approx(stats.ttest_rel(*means).pvalue)
    assert first.compute_p_value(first, "f1") == 1
    expected = stats.bootstrap(means[:1], np.mean, method="percentile", rng=0).confidence_interval
    assert first.compute_interval("f1") == pytest.approx(tuple(expected), abs=0.02)
    low, high = Bootstrap([make_scores(f1=first_values)], range(300)).compute_interval("f1")
    assert high - low < 0.5 * (expected.high - expected.low), "resampling turns would be overconfident"


def test_false_positive_rate_is_five_percent():
    rng = np.random.default_rng(0)
    rejections = []
    groups = np.repeat(np.arange(40), rng.integers(1, 12, 40))
    tokens = rng.integers(3, 20, len(groups))
    for _ in range(400):
        sides = [make_scores(nll=tokens * (3 + rng.normal(size=40)[groups] / 4), tokens=tokens) for _ in range(2)]
        first, other = (Bootstrap([side], groups, 2) for side in sides)
        rejections.append(first.compute_p_value(other, "perplexity") < 0.05)
    assert 0.02 < np.mean(rejections) < 0.08


def test_seed_variance_matches_welch_test_and_t_interval():
    rng = np.random.default_rng(0)
    seed_scores = [rng.normal(0, 1, 3), rng.normal(2, 3, 5)]
    first, other = (Bootstrap([make_scores(f1=[x] * 20) for x in side], range(20)) for side in seed_scores)
    assert first.compute_p_value(other, "f1") == pytest.approx(stats.ttest_ind(*seed_scores, equal_var=False).pvalue)
    expected = stats.ttest_1samp(seed_scores[0], 0).confidence_interval()
    assert first.compute_interval("f1") == pytest.approx(tuple(expected))


def test_identical_seeds_give_the_paired_test_over_data():
    sides = np.random.default_rng(0).normal(size=(2, 30))
    first, other = (Bootstrap([make_scores(f1=side)] * 3, range(30)) for side in sides)
    assert first.compute_p_value(other, "f1") == pytest.approx(stats.ttest_rel(*sides).pvalue)
    constant = Bootstrap([make_scores(f1=[1] * 30)] * 3, range(30))
    assert constant.compute_interval("f1") == (1, 1) and constant.compute_p_value(constant, "f1") == 1


def test_tests_and_intervals_are_calibrated_over_seeds_and_data():
    rng = np.random.default_rng(0)
    rejections = []
    data_only_rejections = []
    coverage = []
    for _ in range(400):
        values = rng.normal(0, 1, 40) + rng.normal(0, 0.3, (2, 3, 1)) + rng.normal(0, 0.5, (2, 3, 40))
        first, other = (Bootstrap([make_scores(f1=seed) for seed in side], range(40)) for side in values)
        rejections.append(first.compute_p_value(other, "f1") < 0.05)
        data_only_rejections.append(stats.ttest_rel(*values.mean(1)).pvalue < 0.05)
        low, high = first.compute_interval("f1")
        coverage.append(low < 0 < high)
    assert 0.01 < np.mean(rejections) < 0.08 and np.mean(data_only_rejections) > 0.3
    assert 0.92 < np.mean(coverage) < 0.99


def test_seeds_are_grouped_and_decoding_is_shown():
    runs = [
        write_fake_run("a", 0.2),
        write_fake_run("b", 0.3, seed=1),
        write_fake_run("c", 0.9, lr=2),
        write_fake_run("d", 0.2, num_beams=4),
    ]
    result = compare([*runs, write_fake_run("e", 0.1)])
    assert [[run.run_path.name for run in system.runs] for system in result.systems] == [
        ["a", "b"],
        ["c"],
        ["d"],
        ["e"],
    ]
    seed_scores = [json.loads(Path(run, "results.json").read_text())["scores"]["bleu2"] for run in "ab"]
    first, better = (result.estimates[name]["bleu2"] for name in "ac")
    assert (first.value, first.seed_sd) == pytest.approx((np.mean(seed_scores), np.std(seed_scores, ddof=1)))
    assert first.interval[0] < first.value < first.interval[1] < better.interval[0]
    assert first.p is None and better.p < 0.01 and "floor: echo the query" in result.estimates
    assert "and over seeds" in result.notes[0] and any(note.startswith("c: one seed") for note in result.notes)
    assert "Decoding differs. d: decoding.num_beams=4" in result.notes and "20 dialogues" in result.notes[0]
    assert list(compare(["mine=a", "other=b"]).estimates)[:2] == ["mine", "other"]


@pytest.mark.parametrize(("users", "unit"), [(10, "10 users"), (2, "20 dialogues")])
def test_resampling_unit_depends_on_user_count(users, unit):
    assert unit in compare([write_fake_run("a", 0.5, users=users)]).notes[0]


def test_released_hits_at_1_is_compared_as_the_summed_variant():
    runs = [write_fake_run(name, 0.5) for name in ("released", "current")]
    columns = {"released": {"hit": 1.0}, "current": {"hit": 0.0, "scored_hit": 1.0}}
    summaries = {"released": {"hits_at_1": 1.0}, "current": {"hits_at_1": 1.0, "hits_at_1_summed": 0.0}}
    for name in columns:
        results = json.loads(Path(name, "results.json").read_text())
        results["scores"] |= summaries[name]
        if name == "released":
            results["signature"]["variants"] += "|hits_at_1:summed"
        Path(name, "results.json").write_text(json.dumps(results))
        path = Path(name, "scores.jsonl")
        rows = [json.loads(line) | columns[name] | {"ranked": 1.0} for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    estimates = compare(runs).estimates
    assert [estimates[name]["hits_at_1_summed"].value for name in columns] == [1, 0]
    assert ["hits_at_1" in estimates[name] for name in columns] == [False, True]


def test_different_tokenizers_are_compared_by_word_perplexity():
    runs = [write_fake_run("a", 0.5), write_fake_run("b", 0.5, tokens=2)]
    result = compare(runs)
    assert "perplexity" not in result.metrics and result.estimates["b"]["word_perplexity"].p == 1
    with pytest.raises(ValueError, match="Use word_perplexity"):
        compare(runs, ["perplexity"])


def test_incomparable_runs_are_rejected():
    first = write_fake_run("a", 0.5)
    with pytest.raises(ValueError, match="different test data"):
        compare([first, write_fake_run("b", 0.5, data=1)])
    with pytest.raises(ValueError, match="scored differently: `tokenisation`"):
        compare([first, write_fake_run("c", 0.5, tokenisation="spaces")])
    with pytest.raises(FileNotFoundError, match=r"holds no results\.json"):
        compare([first, "gone"])
    truncated_path = shutil.copytree(first, "cut") + "/scores.jsonl"
    Path(truncated_path).write_text(Path(truncated_path).read_text().split("\n", 1)[1])
    with pytest.raises(ValueError, match="lines, but"):
        compare([first, "cut"])


@pytest.mark.parametrize(
    ("style", "expected_text"), [("terminal", "p<0.001"), ("markdown", "| rouge_l |"), ("latex", r"rouge\_l &")]
)
def test_compare_command_prints_each_format(capsys, style, expected_text):
    main(["compare", write_fake_run("a", 0.2), write_fake_run("b", 0.9), "--format", style])
    assert expected_text in capsys.readouterr().out


def test_table_escapes_markup_in_cells():
    table = Table([["", "a"], ["[red]\x1b[2J", r"<b>|![x](y) 5% \input{z}"]], ["one\n\\bye"])
    assert "[red]\\x1b[2J" in table.terminal() and "\x1b" not in table.markdown() + table.latex()
    assert r"&lt;b>\|![x]\(y)" in table.markdown()
    assert r"5\% \textbackslash{}input\{z\}" in table.latex() and table.latex().endswith("% \\bye")
