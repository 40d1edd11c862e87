"""Histories as tensors, in which each distinct text appears once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from inrole.models.hf.architectures import TransformerConfig
from inrole.models.inputs.tensor_dataclass import TensorDataclass
from inrole.models.inputs.token_ids import MAX_CHARACTERS_PER_TOKEN, PADDING_ID
from inrole.models.speaker.style_features import extract_style_features

Task = Literal["response", "sequence", "user", "sample"]


class Past(NamedTuple):
    """A speaker's earlier replies, oldest first, perhaps with what each answered and with the speaker's name."""

    replies: list[str]
    queries: list[str] | None = None
    author: str | None = None


@dataclass(frozen=True)
class EncoderSettings:
    """What a profile is made of.

    Args:
        backbone: A Hugging Face encoder's name or directory, for MCP's utterance and history encoders. Without one,
            the profile has only the style features.
        contextual: Run that encoder. Otherwise a text's vector is the mean of its word embeddings.
        max_tokens: Each text is truncated to this many tokens.
        history: How many of a speaker's latest replies make a profile.
        history_layers: Layers of the history encoder. With 0 it is the mean of the replies' vectors.
        history_heads: Its attention heads.
        habits: The number of hashed features of spelling, case, punctuation and words. 0 disables them.
        from_scratch: Instead of `backbone`, a new encoder of this size, with a tokenizer trained on the data.
    """

    backbone: str | None = None
    contextual: bool = True
    max_tokens: int = 64
    history: int = 20
    history_layers: int = 1
    history_heads: int = 8
    habits: int = 4096
    from_scratch: TransformerConfig | None = None

    def __post_init__(self) -> None:
        for name, value, minimum in (
            ("max_tokens", self.max_tokens, 3),
            ("history", self.history, 1),
            ("history_layers", self.history_layers, 0),
            ("history_heads", self.history_heads, 1),
            ("habits", self.habits, 0),
        ):
            if value < minimum:
                raise ValueError(f"The encoder's {name} must be at least {minimum}, not {value}.")
        if self.backbone and self.from_scratch:
            raise ValueError(
                f"The encoder takes a backbone or from_scratch, not both: got backbone={self.backbone!r} and "
                f"from_scratch={self.from_scratch}."
            )
        if not (self.backbone or self.from_scratch or self.habits):
            raise ValueError("The encoder needs a backbone, habits or both: got backbone=None and habits=0.")

    def layout(self, tokenizer: Any = None) -> HistoryLayout:
        """The `HistoryLayout` of these settings. `tokenizer` is the backbone's, if there is one."""
        reads_order = bool((self.backbone or self.from_scratch) and self.history_layers)
        return HistoryLayout(self.history, self.max_tokens, tokenizer, self.habits, reads_order)


@dataclass
class HistoryBatch(TensorDataclass):
    """H histories and S single texts, drawn from U distinct texts.

    Attributes:
        index: `[H, L]`, the texts of each history with the latest last, and -1 where there is none or it is masked.
        singles: `[S]`.
        texts: U.
        ids: `[U, T]`, the texts' tokens, longest first, and padded with -1.
        lengths: Their lengths, which stay on the host.
        habits: The texts' `extract_style_features`.
    """

    index: Tensor
    singles: Tensor
    texts: int
    ids: Tensor
    lengths: tuple[int, ...]
    habits: Tensor | None = None


@dataclass(frozen=True)
class HistoryLayout:
    """Turns text into `HistoryBatch`. It holds no weights, so loader workers can receive it.

    Attributes:
        history, max_tokens, habits: As in `EncoderSettings`.
        reads_order: The order of a history matters to its model.
        queries: Each reply follows its query, so a history is twice as long.
    """

    history: int
    max_tokens: int
    tokenizer: Any = None
    habits: int = 0
    reads_order: bool = True
    queries: bool = False

    def collate_pasts(self, pasts: Sequence[Past]) -> HistoryBatch:
        """Collate the replies of `pasts`, interleaved with their queries if this layout has those."""
        return self([_interleave_queries(past) if self.queries else past.replies for past in pasts])

    def __call__(self, histories: Sequence[Sequence[str | None]], singles: Sequence[str] = ()) -> HistoryBatch:
        """Collate texts, and tokenize each distinct one once.

        Args:
            histories: Each is oldest first, with `None` for a masked reply. Only its latest replies are kept.
            singles: Texts to encode individually.
        """
        max_length = 2 * self.history if self.queries else self.history
        histories = [history[-max_length:] for history in histories]
        texts = list(dict.fromkeys(text for group in (*histories, singles) for text in group if text is not None))
        token_ids: list[list[int]] = []
        if self.tokenizer is not None and texts:
            longest_first = sorted(zip(texts, self._tokenize_texts(texts), strict=True), key=lambda pair: -len(pair[1]))
            texts = [text for text, _ in longest_first]
            token_ids = [ids for _, ids in longest_first]

        text_indices: dict[str | None, int] = {text: index for index, text in enumerate(texts)}
        text_indices[None] = PADDING_ID
        history_indices = [
            [PADDING_ID] * (max_length - len(history)) + [text_indices[text] for text in history]
            for history in histories
        ]
        padded_ids = [ids + [PADDING_ID] * (len(token_ids[0]) - len(ids)) for ids in token_ids]
        return HistoryBatch(
            torch.tensor(history_indices, dtype=torch.long).view(-1, max_length),
            torch.tensor([text_indices[text] for text in singles], dtype=torch.long),
            len(texts),
            torch.tensor(padded_ids, dtype=torch.long),
            tuple(map(len, token_ids)),
            extract_style_features(texts, self.habits) if self.habits else None,
        )

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(
            [text[: MAX_CHARACTERS_PER_TOKEN * self.max_tokens] for text in texts],
            truncation=True,
            max_length=self.max_tokens,
            split_special_tokens=True,
            return_attention_mask=False,
            return_token_type_ids=False,
        )
        return [ids or [0] for ids in encoded["input_ids"]]


def _interleave_queries(past: Past) -> list[str | None]:
    """Each query and then its reply, with `None` for one that is empty or unknown."""
    queries = past.queries or [""] * len(past.replies)
    return [text or None for pair in zip(queries, past.replies, strict=True) for text in pair]


@dataclass
class Pairs(TensorDataclass):
    """One task's N pairs.

    Attributes:
        sides: `[2, N]`, indices of histories, or of single texts for the task `response`.
        labels: `[N, K]`. Two pairs that share a label, such as a user or a text, are no negatives of each other.
            The first is the anchor's user. For the task `user`, the second is the positive's.
    """

    sides: Tensor
    labels: Tensor


@dataclass
class ContrastiveBatch(TensorDataclass):
    """The pairs of all tasks over one set of texts.

    Attributes:
        rows: Outside training, who or what each history or single text is.
        seed: Seeds dropout.
        max_pair_count: No task has more pairs than this on any rank.
    """

    histories: HistoryBatch
    pairs: dict[str, Pairs] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    seed: int | None = None
    max_pair_count: int | None = None
