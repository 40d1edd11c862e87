"""The base class of the baselines, and of a model of your own."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from inrole.models.base import Penalty
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.ops.length_buckets import bucket_by_length
from inrole.models.ops.lm_head import ChunkedLMHead
from inrole.models.scratch.vocabulary import DEFAULT_SIZE, EOS_TOKEN_ID
from inrole.utils.registry import Registered

State = dict[str, Tensor]  # each with a row for each reply


@dataclass
class NetworkInputs:
    """What B replies are conditioned on. Tokens and indices are padded with -1.

    Attributes:
        post: `[B, T]`, the context, which ends in the EOS token.
        texts: `[U, T']`, each distinct text of the personas and histories. The last, which -1 indexes, is empty.
        sayings: `[B, L]`, indices into `texts`: the speaker's persona sentences, then their replies, oldest first.
        prompts: `[B, L]`, the same for what each of those answered, where that is known and was asked for.
        authors: Each speaker's name, if the data has one.
        reply: `[B, T'']`, the reference reply and its EOS token. Only for training and a `latent` network's scoring.
        noise: `[B, latent]`, uniform numbers from which to draw a code.
    """

    post: Tensor
    texts: Tensor
    sayings: Tensor
    prompts: Tensor
    authors: list[str | None]
    reply: Tensor | None
    noise: Tensor


class TiedEmbedding(nn.Module):
    """`vocabulary` embeddings of size `width`, shared by the input and the output layer."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocabulary, width) * width**-0.5)
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        self.dropout = nn.Dropout(0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed `tokens`: `[...]` to `[..., D]`. Padding gets an arbitrary embedding, so mask it."""
        vectors = nn.functional.embedding(tokens.clamp(min=0), self.weight)
        dropped: Tensor = self.dropout(vectors * self.weight.shape[1] ** 0.5)
        return dropped

    def logits(self, states: Tensor) -> Tensor:
        """The logits `[..., V]` of `states` `[..., D]`."""
        return nn.functional.linear(states, self.weight, self.bias).float()


class Network(Registered):
    """A model that is trained from scratch, with a tokenizer trained on the same data.

    Subclass it, and implement `encode` and `decode`. Batching, losses, decoding, checkpoints and chat come with it.

    Args:
        vocabulary: The maximum number of tokens.
        width: The embedding size and hidden size.

    Attributes:
        words: The token embeddings.
        history: How many of the speaker's latest replies it is given.
        text_tokens: Each of those, and each persona sentence, is truncated to this many tokens.
        reads_prompts: It is also given what each answered.
        mixes: `decode` returns its own logits `[B, U, V]`, not hidden states for `words` to score.
        penalties: Terms of the loss. In training, `encode` puts each in the state under its name, as `[B]`.
        latent: The size of `noise`. If any, its perplexity is a bound, which counts a `kl` in the state.
        candidates: The minimum number of replies that decoding generates for `rerank`.
    """

    _noun = "network"
    history = 0
    text_tokens = 32
    reads_prompts = False
    mixes = False
    latent = 0
    candidates = 1
    penalties: Mapping[str, Penalty] = {}

    def __init__(self, vocabulary: int = DEFAULT_SIZE, width: int = 128) -> None:
        super().__init__()
        if width < 2 or width % 2:
            raise ValueError(f"A network's width must be even and at least 2, not {width}.")
        self.vocabulary = vocabulary
        self.width = width
        self.words = TiedEmbedding(max(0, vocabulary), width)

    def encode(self, given: NetworkInputs) -> State:
        """Compute the state that `decode` needs from `given`."""
        raise NotImplementedError

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Advance `state` by `tokens` `[B, U]`, a whole reply or one token. Return `[B, U, D]` and the new state."""
        raise NotImplementedError

    def step(self, state: State, tokens: Tensor, written: int) -> tuple[Tensor, State]:
        """One decoding step. Return the next-token scores `[B, V]` and the new state.

        Args:
            state: From `encode` or the previous step.
            tokens: `[B]`, the last token of each sequence.
            written: The number of tokens generated so far.
        """
        states, state = self.decode(state, tokens[:, None])
        return self.head.logits(states[:, 0]).log_softmax(-1), state

    def rerank(self, state: State, replies: Tensor, scores: Tensor) -> Tensor:
        """`[B]`: the scores by which one of several `candidates` is selected.

        Args:
            state: From `encode`, with a row for each candidate.
            replies: `[B, U]`, the candidates, padded with -1.
            scores: `[B]`, the sum of each candidate's token scores.
        """
        return scores

    @property
    def head(self) -> ChunkedLMHead:
        return ChunkedLMHead() if self.mixes else ChunkedLMHead(self.words.weight, self.words.bias)

    def decode_teacher_forced(self, state: State, replies: Tensor, label_indices: Tensor) -> Tensor:
        """`[N, D]`: the hidden states that predict the labels. Replies are decoded in buckets of similar length.

        Args:
            state: From `encode`.
            replies: `[B, U]`, padded with -1.
            label_indices: `[N]`, flat indices into `replies`.
        """
        max_length = replies.shape[1]
        input_ids = nn.functional.pad(replies[:, :-1].clamp(min=0), (1, 0), value=EOS_TOKEN_ID)
        order, bucket_sizes, bucket_lengths = bucket_by_length(is_not_padding(replies).sum(1), max_length)
        split_state = {name: value.index_select(0, order).split(bucket_sizes) for name, value in state.items()}
        split_ids = input_ids[order].split(bucket_sizes)

        outputs = []
        sorted_row_starts = []
        offset = 0
        for bucket, (bucket_ids, length) in enumerate(zip(split_ids, bucket_lengths, strict=True)):
            bucket_state = {name: values[bucket] for name, values in split_state.items()}
            hidden_states, _ = self.decode(bucket_state, bucket_ids[:, :length])
            outputs.append(hidden_states.flatten(0, 1))
            sorted_row_starts.append(offset + length * torch.arange(len(bucket_ids), device=bucket_ids.device))
            offset += len(outputs[-1])
        row_starts = torch.cat(sorted_row_starts)[order.argsort()]
        output_indices = row_starts[label_indices // max_length] + label_indices % max_length
        return torch.cat(outputs).index_select(0, output_indices)

    def nll(self, state: State, replies: Tensor) -> Tensor:
        """`[B]`: the negative log-likelihood of each of `replies` given `state`, with gradients."""
        label_indices = is_not_padding(replies.flatten()).nonzero()[:, 0]
        outputs = self.decode_teacher_forced(state, replies, label_indices)
        logits = outputs if self.mixes else self.words.logits(outputs)
        token_nll = nn.functional.cross_entropy(logits, replies.flatten()[label_indices], reduction="none")
        return token_nll.new_zeros(len(replies)).index_add(0, label_indices // replies.shape[1], token_nll)


def select_rows(state: State, rows: Tensor) -> State:
    """Index each tensor of `state` with `rows`."""
    return {name: value.index_select(0, rows) for name, value in state.items()}
