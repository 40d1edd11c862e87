"""One run's records as tables."""

from collections.abc import Mapping
from typing import Any

from inrole.evaluation.tables import Table, format_number

UPPER_BOUND_NOTE = "has a latent code, so its perplexities are upper bounds."
SENSITIVITY_LABELS = {
    "changed": "Share of replies that some order changes",
    "changed_per_order": "Share that one other order changes",
    "token_kl": "Bidirectional KL per token, in nats",
    "top_token_changed": "Share of tokens whose likeliest choice changes",
}


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format nested `settings` as `a.b=value` pairs, omitting those that are None."""
    return " ".join(f"{name}={value}" for name, value in flatten_settings(settings).items() if value is not None)


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested `settings` to dotted keys, each starting with `prefix`."""
    result: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            result |= flatten_settings(value, f"{prefix}{name}.")
        else:
            result[prefix + name] = value
    return result


def describe_undefined(undefined: Mapping[str, str]) -> list[str]:
    """Return a note for each score in `undefined`, which maps its name to the reason why it has no value."""
    return [f"{name} has no value: {reason}." for name, reason in undefined.items()]


def describe_held_out(record: Mapping[str, Any]) -> list[str]:
    """Return notes on whether the examples of `record`, a test or an audit, were held out."""
    held_out = record.get("held_out") or {}
    notes = []
    if held_out.get("left_out"):
        notes.append(f"{held_out['left_out']:,} replies were left out, because the model was trained on them.")
    if held_out.get("verified") is False:
        notes.append("The model's training data is not recorded, so these examples may not be held out.")
    return notes


def build_scores_table(
    scores: Mapping[str, float], signature: Mapping[str, Any], undefined: Mapping[str, str]
) -> Table:
    """Tabulate one set of scores.

    Args:
        scores: The result of `Scores.summary`.
        signature: The result of `Scorer.build_signature`.
        undefined: The reason for each score that has no value.
    """
    rows = [[name, format_number(value)] for name, value in scores.items()]
    return Table([["", "score"], *rows], [*describe_undefined(undefined), f"Signature: {format_settings(signature)}"])


def build_results_table(results: Mapping[str, Any]) -> Table:
    """Tabulate `results`, the content of `results.json`, with the wrong-speaker perplexity and trivial baselines."""
    scores = dict(results["scores"])
    baselines = results["floors"]
    columns = {"model": scores}
    if "wrong_speaker_perplexity" in scores:
        columns["wrong speaker"] = {"perplexity": scores.pop("wrong_speaker_perplexity")}
    columns |= {name: baseline["scores"] for name, baseline in baselines.items()}
    rows = [[name, *(format_number(column.get(name)) for column in columns.values())] for name in scores]
    notes = [f"The constant reply is: {baselines['constant reply']['reply']}"]
    if results.get("bounded"):
        notes.append(f"The model {UPPER_BOUND_NOTE}")
    notes += describe_undefined(results.get("undefined", {})) + describe_held_out(results)
    return Table([["", *columns], *rows], [*notes, f"Signature: {format_settings(results['signature'])}"])


def audit_table(audit: Mapping[str, Any]) -> Table:
    """Tabulate `audit`, the content of `audit.json`: each score in the given, worst, best and random orders."""
    columns = ("given", "worst", "best", "mean", "variance")
    rows = [
        [name, *(format_number(score.get(column)) for column in columns)] for name, score in audit["scores"].items()
    ]
    signature = audit["signature"]
    sampled_share = audit["sampled_share"]
    orders = (
        f"a sample of {signature['max_orders']} orders for {sampled_share:.0%} of them"
        if sampled_share
        else "every order"
    )
    notes = [f"{text}: {format_number(audit['sensitivity'][name])}" for name, text in SENSITIVITY_LABELS.items()]
    notes.append(f"{signature['count']:,} replies of {audit['dialogues']:,} dialogues, with {orders}.")
    notes += describe_held_out(audit)
    return Table([["", *columns], *rows], [*notes, f"Signature: {format_settings(signature)}"])
