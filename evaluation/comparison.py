"""Comparison of runs, with confidence intervals and paired tests: `inrole compare`."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from inrole.evaluation.records import Record, Row, get_example_key, label_records, parse_scores
from inrole.evaluation.statistics import Bootstrap, Unit, select_units
from inrole.evaluation.study_index import Selection, resolve_runs
from inrole.evaluation.summaries import UPPER_BOUND_NOTE, describe_held_out, flatten_settings, format_settings
from inrole.evaluation.tables import Table, format_number
from inrole.metrics.suite import Scores

DEFAULT_METRICS = (
    *("perplexity", "wrong_speaker_perplexity", "word_perplexity", "hits_at_1", "hits_at_1_summed"),
    *("bleu1", "bleu2", "rouge_l", "meteor", "cider", "bertscore"),
    *("p_f1", "c_score", "distinct2", "repeat_free", "voice_vs_real"),
)
_PER_TOKEN_METRICS = ("perplexity", "wrong_speaker_perplexity")
_SEED_SETTINGS = ("seed", "decoding.seed")


@dataclass
class System:
    """The runs of one recipe that differ only in their seeds."""

    name: str
    runs: list[Record]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in _get_settings(self.runs[0]).items() if name not in _SEED_SETTINGS}

    @property
    def is_variational(self) -> bool:
        return bool(self.runs[0].content.get("bounded"))

    @property
    def selection(self) -> Selection | None:
        """How a study chose this system among the points of a grid, if it did."""
        selection: Selection | None = self.runs[0].content.get("study", {}).get("selection")
        return selection


@dataclass
class Estimate:
    """A score's mean over seeds.

    Attributes:
        value: The mean.
        interval: The 95% interval over users or dialogues, and over seeds. A pooled score such as Distinct has none.
        p: The p-value of the paired t-test against the first system.
        seed_sd: The standard deviation over seeds, if there are several.
        bound: Whether `value` is an upper bound of the true score.
    """

    value: float
    interval: tuple[float, float] | None = None
    p: float | None = None
    seed_sd: float | None = None
    bound: bool = False

    def __str__(self) -> str:
        prefix = "≤" if self.bound else ""
        lines = [prefix + format_number(self.value)]
        if self.interval:
            lines.append(f"[{format_number(self.interval[0])}, {format_number(self.interval[1])}]")
        if self.seed_sd is not None:
            lines.append(f"sd {format_number(self.seed_sd)}")
        if self.p is not None:
            lines.append("p<0.001" if self.p < 0.001 else f"p={self.p:.3f}")
        return "\n".join(lines)


@dataclass
class Comparison:
    """`estimates[system][metric]`, with the trivial baselines last, and the `notes` that are printed below them."""

    systems: list[System]
    metrics: list[str]
    estimates: dict[str, dict[str, Estimate]]
    notes: list[str]

    def table(self) -> Table:
        rows = [
            [name, *(str(estimates.get(metric, "")) for metric in self.metrics)]
            for name, estimates in self.estimates.items()
        ]
        table = Table([["", *self.metrics], *rows], self.notes)
        chosen = {
            system.name: format_settings(system.selection["chosen"]) for system in self.systems if system.selection
        }
        return table.add_column("chosen on validation", chosen) if chosen else table

    def _repr_markdown_(self) -> str:
        return self.table().markdown()


def compare(
    runs: Sequence[str | Path | Record],
    metrics: Sequence[str] | None = None,
    by: Unit | None = None,
    resamples: int = 1000,
) -> Comparison:
    """Compare the results of `inrole test`. The first run is the baseline of the t-tests.

    Args:
        runs: Directories or results files, each as a path or as `NAME=PATH`. A study's directory gives its runs.
        metrics: Score names. By default a study's, or else those of `DEFAULT_METRICS` that some run has.
        by: The resampling unit. By default `user` if the data has 10 or more users, and otherwise `dialogue`.
        resamples: The number of bootstrap resamples.
    """
    records = resolve_runs(runs, ["results"])
    systems = group_seeds(records)
    rows = align_rows(records, "scores")
    unit, groups = select_units(rows[records[0].path], by)
    scores = {path: parse_scores(run_rows) for path, run_rows in rows.items()}
    token_counts = [run_scores.columns["tokens"] for run_scores in scores.values()]
    same_tokenizer = all(torch.equal(counts, token_counts[0]) for counts in token_counts)
    study_metrics = records[0].content.get("study", {}).get("metrics")
    metric_names = _select_metrics(records, metrics or study_metrics, same_tokenizer)

    summaries = {record.path: record["scores"] for record in records}
    estimates = estimate_scores(systems, scores, summaries, metric_names, groups, resamples)
    for name, baseline in records[0]["floors"].items():
        values = baseline["scores"]
        baseline_estimates = {metric: Estimate(values[metric]) for metric in metric_names if metric in values}
        if baseline_estimates:
            estimates[f"floor: {name}"] = baseline_estimates

    notes = describe_method(systems, unit, groups)
    notes += [f"{system.name} {UPPER_BOUND_NOTE}" for system in systems if system.is_variational]
    notes += [f"{system.name}: {note}" for system in systems for note in describe_held_out(system.runs[0].content)]
    if not same_tokenizer:
        notes.append("The runs' tokens differ, so perplexity is per word.")
    return Comparison(systems, metric_names, estimates, notes + describe_differences(systems))


def estimate_scores(
    systems: Sequence[System],
    scores: Mapping[Path, Scores],
    summaries: Mapping[Path, Mapping[str, float]],
    metrics: Sequence[str],
    groups: Sequence[Hashable],
    resamples: int,
) -> dict[str, dict[str, Estimate]]:
    """Return `estimates[system][metric]`.

    Args:
        systems: The first is the baseline of the t-tests.
        scores: Each run's per-example scores, by the path of its record.
        summaries: Each run's scores on the whole set, by the path of its record.
        metrics: Score names. A system gets those that all its runs have.
        groups: The user or dialogue of each example.
        resamples: The number of bootstrap resamples.
    """
    estimates: dict[str, dict[str, Estimate]] = {}
    baseline: Bootstrap | None = None
    baseline_metrics: set[str] = set()
    for system in systems:
        system_scores = [scores[run.path] for run in system.runs]
        bootstrap = Bootstrap(system_scores, groups, resamples)
        resampled_metrics = set.intersection(*(set(run_scores.names) for run_scores in system_scores))
        estimates[system.name] = {}
        for metric in metrics:
            if not all(metric in summaries[run.path] for run in system.runs):
                continue
            values = [summaries[run.path][metric] for run in system.runs]
            estimate = Estimate(
                fmean(values),
                seed_sd=stdev(values) if len(values) > 1 else None,
                bound=system.is_variational and metric.endswith("perplexity"),
            )
            if metric in resampled_metrics and bootstrap.group_count > 1:
                estimate.interval = bootstrap.compute_interval(metric)
                if baseline is not None and metric in baseline_metrics:
                    estimate.p = bootstrap.compute_p_value(baseline, metric)
            estimates[system.name][metric] = estimate
        if baseline is None:
            baseline = bootstrap
            baseline_metrics = resampled_metrics
    return estimates


def describe_method(systems: Sequence[System], unit: Unit, groups: Sequence[Hashable]) -> list[str]:
    """Return notes that explain the intervals, p-values and standard deviations of the estimates.

    Args:
        systems: The compared systems, the baseline first.
        unit: The resampling unit.
        groups: The user or dialogue of each example.
    """
    group_count = len(set(groups))
    has_seeds = any(len(system.runs) > 1 for system in systems)
    if group_count > 1:
        units = f"{group_count:,} {unit}s"
        intervals = f"intervals over {units} and over seeds" if has_seeds else f"bootstrap intervals over {units}"
        method = f"{len(groups):,} replies. Brackets: 95% {intervals}."
        if len(systems) > 1:
            method += f" p: paired t-test against {systems[0].name}."
    else:
        method = f"{len(groups):,} replies of one {unit}, which is too few for intervals and tests."
    notes = [method]
    for system in systems:
        if len(system.runs) > 1:
            notes.append(f"{system.name}: the mean of {len(system.runs)} seeds; sd is over those.")
        elif has_seeds:
            notes.append(f"{system.name}: one seed, so no interval or p covers its variance over seeds.")
        if selection := system.selection:
            point_count = len(selection["points"])
            notes.append(f"{system.name}: the best of {point_count} grid points by validation {selection['score']}.")
    return notes


def group_seeds(records: Sequence[Record]) -> list[System]:
    """Group the `records` that differ only in their seeds."""
    systems: list[System] = []
    for record, label in zip(records, label_records(records), strict=True):
        new_system = System(label, [record])
        for system in systems:
            same_recipe = system.settings == new_system.settings and system.runs[0].name == record.name
            if same_recipe and _get_seeds(record) not in map(_get_seeds, system.runs):
                system.runs.append(record)
                break
        else:
            systems.append(new_system)
    return systems


def label_seeds(records: Sequence[Record]) -> list[str]:
    """Return a distinct label for each of `records`, with its seed if it shares its name with another."""
    name_counts = Counter(record.name for record in records)
    renamed_records = []
    for record in records:
        seed = record.content.get("recipe", {}).get("seed")
        needs_seed = record.name and name_counts[record.name] > 1 and seed is not None
        renamed_records.append(replace(record, name=f"{record.name}, seed {seed}") if needs_seed else record)
    return label_records(renamed_records)


def align_rows(records: Sequence[Record], kind: str) -> dict[Path, list[Row]]:
    """Return `read_rows(kind)` of each of `records`, sorted by example. Raise ValueError if they are not comparable."""
    first = records[0]
    names = dict.fromkeys(name for record in records for name in record["signature"])  # an older file lacks some
    for record in records:
        for name in names:
            expected = first["signature"].get(name)
            actual = record["signature"].get(name)
            if name != "decoding" and actual != expected:
                reason = "on different test data" if name in ("data", "count") else "scored differently"
                raise ValueError(
                    f"{first.path} and {record.path} were {reason}: `{name}` is {expected!r} and {actual!r}."
                )
    rows = {record.path: sorted(record.read_rows(kind), key=get_example_key) for record in records}
    expected_keys = list(map(get_example_key, rows[first.path]))
    for path, run_rows in rows.items():
        if list(map(get_example_key, run_rows)) != expected_keys:
            raise ValueError(f"{first.path} and {path} number their examples differently. Test both on one file.")
    return rows


def load_predictions(records: Sequence[Record]) -> dict[str, list[Row]]:
    """Return the predictions of the first seed of each system in `records`, sorted by example."""
    first_runs = {system.name: system.runs[0] for system in group_seeds(records)}
    rows = align_rows(list(first_runs.values()), "predictions")
    return {name: rows[run.path] for name, run in first_runs.items()}


def describe_differences(systems: Sequence[System]) -> list[str]:
    """Return notes on the decoding settings, and then the other settings, in which `systems` differ."""
    settings = [system.settings for system in systems]
    names = dict.fromkeys(name for system_settings in settings for name in system_settings)
    differing = [name for name in names if any(other.get(name) != settings[0].get(name) for other in settings)]
    decoding_names = [name for name in differing if name.startswith("decoding.")]
    other_names = [name for name in differing if name not in decoding_names]
    return [
        *_describe_settings("Decoding differs", decoding_names, systems),
        *_describe_settings("Other settings differ", other_names, systems),
    ]


def _describe_settings(title: str, names: list[str], systems: Sequence[System]) -> list[str]:
    """Return one note with the majority values of the settings `names`, and one for each system that deviates."""
    settings = [system.settings for system in systems]
    majority = {}
    for name in names:
        values = [system_settings.get(name) for system_settings in settings]
        for value in values:
            if 2 * values.count(value) > len(values):
                majority[name] = value
    notes = []
    if format_settings(majority):
        notes.append(f"{title}. Most have: {format_settings(majority)}")
    for system, system_settings in zip(systems, settings, strict=True):
        deviations = {}
        for name in names:
            value = system_settings.get(name)
            if name not in majority:
                deviations[name] = value
            elif value != majority[name]:
                deviations[name] = "unset" if value is None else value
        if deviations:
            notes.append(f"{title}. {system.name}: {format_settings(deviations) or 'none of those set'}")
    return notes


def _get_seeds(record: Record) -> list[Any]:
    settings = _get_settings(record)
    return [settings.get(name) for name in _SEED_SETTINGS]


def _get_settings(record: Record) -> dict[str, Any]:
    # `inrole audit` records the model's name, but not its training settings.
    settings = {"model": record["model"]} if "model" in record.content else record["recipe"] | record["shown"]
    return flatten_settings(settings | {"decoding": record["signature"]["decoding"]})


def _select_metrics(records: Sequence[Record], requested: Sequence[str] | None, same_tokenizer: bool) -> list[str]:
    available = list(dict.fromkeys(name for record in records for name in record["scores"]))
    if not requested:
        excluded = ("word_perplexity",) if same_tokenizer else _PER_TOKEN_METRICS
        return [name for name in DEFAULT_METRICS if name in available and name not in excluded]
    for name in requested:
        if name not in available:
            raise ValueError(f"No run has the score {name!r}. They have {', '.join(available)}.")
        if name in _PER_TOKEN_METRICS and not same_tokenizer:
            raise ValueError(f"The runs' tokens differ, so {name} per token is not comparable. Use word_perplexity.")
    return list(requested)
