"""Recurrent encoders and decoders."""

import torch
from torch import Tensor, nn

from inrole.models.baselines.attention import read_memory
from inrole.models.inputs.token_ids import PADDING_ID, is_not_padding
from inrole.models.ops.length_buckets import bucket_by_length, run_in_buckets
from inrole.models.scratch.network import NetworkInputs, State, TiedEmbedding


class LSTM(nn.LSTM):
    """One fp32 layer from `input_size` to `width`. Autocast would request a bf16 kernel that many CPUs lack."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__(input_size, width, batch_first=True)

    def forward(self, vectors: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Map `vectors` `[B, T, input_size]` and the state `hidden` `[B, 2D]` to `[B, T, D]` and the final state."""
        initial_state = None
        if hidden is not None:
            initial_state = hidden.float().unflatten(1, (2, -1)).transpose(0, 1).contiguous().split(1)
        with torch.autocast(vectors.device.type, enabled=False):
            outputs, final_state = super().forward(vectors.float(), initial_state)
        return outputs, torch.cat(final_state, 2)[0]


class TextEncoder(nn.Module):
    """A bidirectional LSTM of size `width`. On a CPU, two unidirectional ones are fused; a packed sequence is not."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.forwards = LSTM(width, width // 2)
        self.backwards = LSTM(width, width // 2)

    def forward(self, vectors: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Map right-padded `vectors` `[n, T, D]` and their `padding_mask` to token states and text vectors."""
        lengths = padding_mask.sum(1).clamp(min=1)

        def encode_bucket(rows: Tensor | slice, length: int) -> Tensor:
            return self._run_bidirectional(vectors[rows, :length], lengths[rows])

        states = run_in_buckets(encode_bucket, lengths, padding_mask.shape[1])
        return states, _get_final_states(states, lengths)

    def encode_texts(self, words: TiedEmbedding, texts: Tensor) -> Tensor:
        """`[n, D]`: the vectors of `texts` `[n, T]`. `words` embeds them by length bucket, which skips most padding."""
        lengths = is_not_padding(texts).sum(1).clamp(min=1)
        order, bucket_sizes, bucket_lengths = bucket_by_length(lengths, texts.shape[1])
        text_vectors = []
        for rows, length in zip(order.split(bucket_sizes), bucket_lengths, strict=True):
            states = self._run_bidirectional(words(texts[rows, :length]), lengths[rows])
            text_vectors.append(_get_final_states(states, lengths[rows]))
        return torch.cat(text_vectors).index_select(0, order.argsort())

    def _run_bidirectional(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        text_count, max_length = vectors.shape[:2]
        flat_indices = torch.arange(text_count * max_length, device=vectors.device).view(text_count, max_length)
        reversed_indices = flat_indices[:, :1] + (lengths[:, None] - 1 - flat_indices[0]).clamp(min=0)

        def reverse_tokens(states: Tensor) -> Tensor:
            return nn.functional.embedding(reversed_indices, states.flatten(0, 1))

        backward_states, _ = self.backwards(reverse_tokens(vectors))
        forward_states, _ = self.forwards(vectors)
        return torch.cat([forward_states, reverse_tokens(backward_states)], 2)


def _get_final_states(states: Tensor, lengths: Tensor) -> Tensor:
    forwards, backwards = states.chunk(2, 2)
    return torch.cat([forwards.take_along_dim(lengths[:, None, None] - 1, 1)[:, 0], backwards[:, 0]], 1)


def gather_vectors(vectors: Tensor, index: Tensor) -> Tensor:
    """`[B, L, D]`: the rows of `vectors` `[U, D]` at `index` `[B, L]`, in which -1 selects the last."""
    return nn.functional.embedding(index % len(vectors), vectors)


def get_compaction_order(index: Tensor) -> Tensor:
    """The permutation `[B, L]` that moves the padding in each row of `index` to the right."""
    return (index == PADDING_ID).long().argsort(dim=1, stable=True)


def encode_utterances(encoder: TextEncoder, words: TiedEmbedding, given: NetworkInputs) -> tuple[Tensor, Tensor]:
    """The context of a "-P" model: earlier posts and replies in turn, then the post. `[B, K, D]` and a padding mask.

    Args:
        encoder: Encodes each utterance.
        words: The token embeddings.
        given: The network's inputs.
    """
    vectors = torch.cat([encoder.encode_texts(words, given.post), encoder.encode_texts(words, given.texts)])
    batch_size = len(given.post)
    history_indices = torch.stack([given.prompts, given.sayings], 2).flatten(1)
    history_indices = (history_indices + batch_size).where(is_not_padding(history_indices), PADDING_ID)
    post_indices = torch.arange(batch_size, device=history_indices.device)[:, None]
    index = torch.cat([history_indices, post_indices], 1)
    index = index.gather(1, get_compaction_order(index))
    return gather_vectors(vectors, index), is_not_padding(index)


class Decoder(nn.Module):
    """An LSTM of size `width`, whose inputs are extended by the `extra_input_size` values of `state["joined"]`."""

    def __init__(self, width: int, extra_input_size: int = 0) -> None:
        super().__init__()
        self.start = nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh())
        self.lstm = LSTM(width + extra_input_size, width)

    def forward(self, state: State, vectors: Tensor) -> tuple[Tensor, State]:
        """Map `vectors` `[B, U, D]` to `[B, U, D]`. `state["hidden"]` is initially the output of `start`."""
        if "joined" in state:
            vectors = torch.cat([vectors, state["joined"][:, None].expand(-1, vectors.shape[1], -1)], 2)
        outputs, hidden = self.lstm(vectors, state["hidden"])
        return outputs, state | {"hidden": hidden}


class Attentive(nn.Module):
    """A post's encoder, and a decoder that attends over it (Luong et al. 2015).

    Args:
        width: The hidden size.
        extra_input_size: The size of what is concatenated to each of the decoder's inputs.
        extra_output_size: The size of the `extras` of `attend_to_post`.
    """

    def __init__(self, width: int, extra_input_size: int = 0, extra_output_size: int = 0) -> None:
        super().__init__()
        self.encoder = TextEncoder(width)
        self.decoder = Decoder(width, extra_input_size)
        self.query = nn.Linear(width, width, bias=False)
        self.out = nn.Sequential(nn.Linear(2 * width + extra_output_size, width), nn.Tanh(), nn.Dropout(0.1))

    def encode(self, vectors: Tensor, padding_mask: Tensor) -> State:
        """The initial state for a post's `vectors` and `padding_mask`. Its `summary` is the post's vector."""
        post, summary = self.encoder(vectors, padding_mask)
        return {"post": post, "in_post": padding_mask, "summary": summary, "hidden": self.decoder.start(summary)}

    def forward(self, state: State, vectors: Tensor) -> tuple[Tensor, State]:
        outputs, state = self.decoder(state, vectors)
        return self.attend_to_post(state, outputs), state

    def attend_to_post(self, state: State, outputs: Tensor, *extras: Tensor) -> Tensor:
        """Combine the decoder's `outputs` `[B, U, D]`, their attention over the post in `state`, and `extras`."""
        post_context = read_memory(self.query(outputs), state["post"], state["in_post"])
        result: Tensor = self.out(torch.cat([outputs, post_context, *extras], 2))
        return result
