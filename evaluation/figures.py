"""Plots, as matplotlib figures. A notebook displays a figure that is the last expression of a cell."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from textwrap import wrap
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
import torch
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Normalize, PowerNorm
from rich.cells import cell_len
from torch import Tensor, nn

from inrole.evaluation.printing import escape_control_characters

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's, and grey
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
MAX_HEAT_MAP_TOKENS = 24
MAX_HEAT_MAP_COLUMNS = 100


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook displays without pyplot and its global state."""

    def render_image(self, kind: str) -> bytes:
        """Render in the format `kind`, `svg` or `png`. An SVG keeps its text as text, so the viewer's fonts apply."""
        with _apply_style(), BytesIO() as file:
            self.savefig(file, format=kind, dpi=120, metadata={"Date": None} if kind == "svg" else None)
            return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.render_image("png")


@contextmanager
def _apply_style() -> Iterator[None]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    settings: Any = {
        "font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed), "sans-serif"],
        "font.size": 9,
        "text.parse_math": False,  # a reply may contain dollar signs
        "text.usetex": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "inrole",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": f"cycler(color={COLORS})",
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _create_figure(height: float) -> Figure:
    return Figure(figsize=(9, height), layout="constrained")


@_apply_style()
def order_scores(audits: Mapping[str, Mapping[str, Any]], metric: str = "sentence_bleu1") -> Figure:
    """Plot each audit's range from the worst to the best order, and its runs with random orders.

    Args:
        audits: The content of each `audit.json`, by label.
        metric: A score with per-example values.
    """
    figure = _create_figure(1.2 + 0.45 * len(audits))
    range_axes, run_axes = figure.subplots(1, 2, sharey=True)
    for i, audit in enumerate(audits.values()):
        score = audit["scores"][metric]
        color = COLORS[i % len(COLORS)]
        range_axes.plot([score["worst"], score["best"]], [i, i], "|-", color=color, markersize=14, linewidth=2)
        range_axes.plot(score["given"], i, "o", color=color)
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(score["runs"]))
        run_axes.scatter(score["runs"], i + jitter, 8, color, alpha=0.5, linewidths=0)
    range_axes.set_yticks(range(len(audits)), map(escape_control_characters, audits))
    range_axes.set(
        title="Each reply's worst to best order; dot: as given", xlabel=metric, ylim=(len(audits) - 0.5, -0.5)
    )
    run_axes.locator_params("x", nbins=5)
    run_axes.set(title="Runs with random orders", xlabel=metric)
    return figure


@_apply_style()
def token_kl(audits: Mapping[str, Mapping[str, Any]], replies: int = 5) -> Figure:
    """Plot a heat map of each reference token's KL divergence between orders.

    Args:
        audits: The content of each `audit.json`, by label.
        replies: The number of references. Those with the highest token KL in the first audit are shown.
    """
    examples = {
        name: {(example["dialogue"], example["turn"], example["reference"]): example for example in audit["examples"]}
        for name, audit in audits.items()
    }
    first_audit = next(iter(examples.values()))
    keys = sorted(first_audit, key=lambda key: -_get_max_kl(first_audit[key]))[:replies]
    labels = []
    row_examples = []
    y_positions: list[float] = []
    for key_index, key in enumerate(keys):
        for name, examples_by_key in examples.items():
            if key in examples_by_key:
                labels.append(escape_control_characters(name))
                row_examples.append(examples_by_key[key])
                y_positions.append(len(y_positions) + 0.4 * key_index)

    figure = _create_figure(1.1 + 0.3 * len(labels) + 0.12 * len(keys))
    axes = figure.subplots()
    # A minimum for the top of the color scale keeps rounding errors white.
    color_norm = PowerNorm(0.5, 0, max(0.01, *map(_get_max_kl, row_examples)))
    row_widths = []
    for y, example in zip(y_positions, row_examples, strict=True):
        mesh, row_width = _draw_token_row(axes, y, example, color_norm)
        row_widths.append(row_width)
    axes.set_yticks(y_positions, labels)
    axes.set(xticks=[], xlim=(0, max(60, *row_widths)), ylim=(y_positions[-1] + 0.5, -0.5), frame_on=False)
    figure.colorbar(mesh, location="bottom", shrink=0.4, aspect=30, label="Bidirectional KL between orders, in nats")
    return figure


def _get_max_kl(example: Mapping[str, Any]) -> float:
    return float(max(example["kl"][:MAX_HEAT_MAP_TOKENS]))


def _draw_token_row(axes: Axes, y: float, example: Mapping[str, Any], color_norm: Normalize) -> tuple[QuadMesh, float]:
    """Draw one row of the heat map, and return its mesh and its width."""
    tokens = [
        escape_control_characters(token.strip() or repr(token)[1:-1])[:14]
        for token in example["tokens"][:MAX_HEAT_MAP_TOKENS]
    ]
    edges = np.cumsum([0, *(cell_len(token) + 1.2 for token in tokens)])
    token_count = int(np.searchsorted(edges, MAX_HEAT_MAP_COLUMNS, "right")) - 1
    edges = edges[: token_count + 1]
    values = np.array(example["kl"][:token_count])
    mesh = axes.pcolormesh(
        edges, [y - 0.46, y + 0.46], values[None], cmap="Oranges", norm=color_norm, edgecolors="white"
    )
    for token, x, value in zip(tokens, (edges[:-1] + edges[1:]) / 2, values, strict=False):
        text_color = "white" if color_norm(value) > 0.7 else "black"
        axes.text(x, y, token, ha="center", va="center", fontsize=8, color=text_color)
    return mesh, float(edges[-1])


def project_pca(vectors: Tensor) -> Tensor:
    """Project `vectors` `[n, D]` onto their first two principal components, `[n, 2]`."""
    left_vectors, singular_values, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    return nn.functional.pad((left_vectors * singular_values)[:, :2], (0, max(0, 2 - len(singular_values))))


def compute_similarity_histogram(profiles: Tensor, bins: int = 100) -> Tensor:
    """Return the histogram of the pairwise cosines of `profiles` `[users, D]`, with `bins` bins from -1 to 1."""
    normalized = nn.functional.normalize(profiles)
    rows, columns = torch.triu_indices(len(profiles), len(profiles), 1)
    cosines = (normalized @ normalized.T)[rows, columns]
    return cosines.clamp(-1, 1).histc(bins, -1, 1)


@_apply_style()
def utterance_pca(planes: Mapping[str, Any], users: Sequence[int]) -> Figure:
    """Plot utterance embeddings, with one color for each user.

    Args:
        planes: A result of `project_pca` for each panel, by title, such as before and after pre-training.
        users: The user of each point.
    """
    figure = _create_figure(3.6)
    for axes, (name, plane) in zip(figure.subplots(1, len(planes), squeeze=False)[0], planes.items(), strict=True):
        for user_number, user in enumerate(dict.fromkeys(users), 1):
            points = np.asarray(plane)[np.array(users) == user]
            axes.scatter(*points.T, s=14, alpha=0.75, linewidths=0, label=f"user {user_number}")
        axes.set(title=escape_control_characters(name), xlabel="First principal component", ylabel="Second")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


@_apply_style()
def user_similarity(counts: Mapping[str, Any]) -> Figure:
    """Plot a histogram for each of `counts`, the results of `compute_similarity_histogram` by label."""
    figure = _create_figure(2.8)
    axes = figure.subplots()
    handles = [
        axes.stairs(histogram, np.linspace(-1, 1, len(histogram) + 1), fill=True, alpha=0.6)
        for histogram in counts.values()
    ]
    axes.legend(handles, map(escape_control_characters, counts), frameon=False)
    axes.set(xlabel="Cosine between two users' profiles", ylabel="Pairs of users")
    return figure


@_apply_style()
def history_length(
    curves: Mapping[str, Mapping[str, Any]], metrics: Sequence[str] = ("perplexity", "bleu1", "p_f1")
) -> Figure:
    """Plot scores against the length of the history.

    Args:
        curves: The `results` of each `HistoryLength` callback, by label.
        metrics: The score of each panel.
    """
    figure = _create_figure(3)
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for curve in curves.values():
            [line] = axes.plot(curve["lengths"], [scores[metric] for scores in curve["scores"]], "o-", markersize=4)
            bounds = [intervals[metric] for intervals in curve.get("intervals", ()) if metric in intervals]
            if bounds:
                axes.fill_between(
                    curve["lengths"], *zip(*bounds, strict=True), color=line.get_color(), alpha=0.12, lw=0
                )
        axes.set(title=metric, xlabel="Replies in the history")
        axes.locator_params("x", integer=True)
    figure.legend(
        axes.lines, map(escape_control_characters, curves), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


@_apply_style()
def sample_replies(table: Sequence[Sequence[str]]) -> Figure:
    """Draw `table`, such as the result of `side_by_side`. Its first row is the header."""
    column_width = 135 // len(table[0])
    cells = [[wrap(escape_control_characters(text), column_width, max_lines=6) for text in row] for row in table]
    row_tops = np.cumsum([0, *(max(map(len, row)) + 0.7 for row in cells)])
    figure = _create_figure(0.2 + 0.17 * row_tops[-1])
    axes = figure.subplots()
    for top, row in zip(row_tops, cells, strict=False):
        axes.axhline(top - 0.35, color="#dddddd", linewidth=0.8)
        for x, lines in enumerate(row):
            axes.text(x, top, "\n".join(lines), va="top", fontsize=8, weight="normal" if top else "bold", clip_on=True)
    axes.set(xlim=(0, len(table[0])), ylim=(row_tops[-1], -0.3))
    axes.set_axis_off()
    return figure
