"""Random samples of replies, for display."""

import random
from collections.abc import Mapping, Sequence

from inrole.evaluation.records import Row

MAX_DISPLAYED_HISTORY = 5


def sample_indices(row_count: int, sample_size: int, seed: int = 0) -> list[int]:
    """Sample indices without replacement.

    Args:
        row_count: The indices are below this.
        sample_size: The maximum number of indices.
        seed: The random seed.
    """
    return random.Random(seed).sample(range(row_count), min(sample_size, row_count))


def format_speaker(row: Row, max_history: int = MAX_DISPLAYED_HISTORY) -> str:
    """Format the persona of `row` and the speaker's last `max_history` replies, one per line."""
    texts = [*row.get("persona", ()), *(row.get("own_history") or [])[-max_history:]]
    return "\n".join(text.replace("\n", " / ") for text in texts)


def side_by_side(predictions: Mapping[str, Sequence[Row]], count: int = 12) -> list[list[str]]:
    """Return a header and sampled examples, with a column for each run's reply.

    Args:
        predictions: Each run's rows, by label. All must be in the same order.
        count: The maximum number of examples.
    """
    examples = next(iter(predictions.values()))
    rows = [
        [format_speaker(examples[index]), examples[index]["query"], examples[index]["reference"]]
        + [run_rows[index]["prediction"] for run_rows in predictions.values()]
        for index in sample_indices(len(examples), count)
    ]
    return [["speaker", "query", "true reply", *predictions], *rows]
