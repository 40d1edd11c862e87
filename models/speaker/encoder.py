"""Speaker vectors: MCP's two encoders (Huang et al., Findings of EMNLP 2022), and style features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from inrole.models.hf.attention_mask import to_hf_padding_mask
from inrole.models.inputs.histories import EncoderSettings, HistoryBatch
from inrole.models.inputs.token_ids import PADDING_ID, is_not_padding
from inrole.models.ops.length_buckets import compute_bucket_sizes
from inrole.models.ops.onednn_linear import limit_onednn_kernel_caches
from inrole.models.speaker.style_features import StyleFeatureEncoder
from inrole.models.training_record import TrainingRecord

TEXT_BATCH_SIZE = 2048


def masked_mean(vectors: Tensor, padding_mask: Tensor) -> Tensor:
    """`[n, D]`: the mean of `vectors` `[n, T, D]` where `padding_mask` `[n, T]` is true, or 0 for an empty row."""
    return (vectors * padding_mask[..., None]).sum(1) / padding_mask.sum(1, keepdim=True).clamp(min=1)


class UtteranceEncoder(nn.Module):
    """The mean of the last hidden states of `network` if `contextual`, otherwise of its word embeddings."""

    def __init__(self, network: Any, contextual: bool) -> None:
        super().__init__()
        self.config = network.config
        self.contextual = contextual
        if getattr(network, "pooler", None) is not None:
            network.pooler = None
        network = network.get_encoder() if network.config.is_encoder_decoder else network
        self.network = network if contextual else network.get_input_embeddings()
        self.width: int = self.config.hidden_size if contextual else self.network.weight.shape[1]

    def forward(self, histories: HistoryBatch) -> Tensor:
        """`[U + 1, D]`: each text's vector, then zeros for the index -1."""
        parts = []
        start = 0
        for bucket_size in compute_bucket_sizes(histories.lengths, histories.ids.is_cpu):
            padded_ids = histories.ids[start : start + bucket_size, : histories.lengths[start]]
            start += bucket_size
            input_ids = padded_ids.clamp(min=0)
            padding_mask = is_not_padding(padded_ids)
            if self.contextual:
                attention_mask = to_hf_padding_mask(padding_mask, self.network)
                states = self.network(input_ids=input_ids, attention_mask=attention_mask)[0]
            else:
                states = self.network(input_ids)
            parts.append(masked_mean(states.float(), padding_mask))
        return torch.cat([*parts, torch.zeros(1, self.width, device=histories.index.device)])


class HistoryEncoder(nn.Module):
    """A mean-pooled Transformer over a history's vectors of size `width`, with the layers of `settings`."""

    def __init__(self, width: int, settings: EncoderSettings, dropout: float) -> None:
        super().__init__()
        layers = settings.history_layers
        heads = settings.history_heads
        if layers and width % heads:
            raise ValueError(f"history_heads is {heads}, which does not divide the encoder's width of {width}.")
        self.positions = nn.Parameter(torch.randn(settings.history, width) * 0.02) if layers else None
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, vectors: Tensor, padding_mask: Tensor) -> Tensor:
        """`[H, L, D]` and `[H, L]` to `[H, D]`."""
        if self.positions is not None and len(vectors):
            vectors = vectors + self.positions
            key_padding_mask = ~padding_mask & padding_mask.any(1, keepdim=True)  # a fully masked row would give NaN
            for layer in self.layers:
                vectors = layer(vectors, src_key_padding_mask=key_padding_mask)
        return masked_mean(vectors, padding_mask)


class SpeakerEncoder(nn.Module):
    """Gives a text its vector, and a history its profile.

    Either concatenates the network's vector and the style features at equal norm, so that its cosine is the mean of
    theirs. An empty history's profile is 0.

    Args:
        settings: What a profile is made of.
        network: A Hugging Face encoder, or `None` for style features alone.
        tokenizer: That encoder's tokenizer.
        dropout: Of the history encoder; by default 0.1.

    Attributes:
        layout: Turns text into the input of `forward`.
        vocabulary: Trains that layout's tokenizer, if the encoder is trained from scratch.
        origin, training_record: As for `DialogueModel`.
        width: The size of a vector.
    """

    def __init__(
        self, settings: EncoderSettings, network: Any = None, tokenizer: Any = None, dropout: float | None = None
    ) -> None:
        super().__init__()
        limit_onednn_kernel_caches()  # without a backbone, no `patch_model` has done so
        self.settings = settings
        self.layout = settings.layout(tokenizer)
        self.vocabulary: nn.Module | None = None
        self.origin: dict[str, Any] = {}
        self.training_record = TrainingRecord()
        self.utterances = None if network is None else UtteranceEncoder(network, settings.contextual)
        width = self.utterances.width if self.utterances else 0
        self.history = HistoryEncoder(width, settings, 0.1 if dropout is None else dropout) if width else None
        self.habits = StyleFeatureEncoder(settings.habits) if settings.habits else None
        self.width = width + settings.habits

    def forward(self, histories: HistoryBatch) -> tuple[Tensor, Tensor]:
        """The unit vectors of the single texts, `[S, D]`, and of the histories, `[H, D]`."""
        index = histories.index
        singles = histories.singles
        padding_mask = is_not_padding(index)
        parts = []
        if self.utterances and self.history:
            vectors = self.utterances(histories)
            history_vectors = nn.functional.embedding(index % len(vectors), vectors)
            parts.append(torch.cat([vectors.index_select(0, singles), self.history(history_vectors, padding_mask)]))
        if self.habits:
            single_histories = nn.functional.pad(singles[:, None], (index.shape[1] - 1, 0), value=PADDING_ID)
            parts.append(self.habits(histories.habits, histories.texts, torch.cat([single_histories, index])))
        unit_vectors = torch.cat([nn.functional.normalize(part.float()) for part in parts], 1) * len(parts) ** -0.5
        text_vectors = unit_vectors[: len(singles)]
        profiles = unit_vectors[len(singles) :] * padding_mask.any(1, keepdim=True)
        return text_vectors, profiles

    def utterance_vectors(self, texts: Sequence[str]) -> Tensor:
        """`[n, D]` on the CPU, one for each of `texts`."""
        check_texts(texts, "texts")
        with evaluation_mode(self) as device:
            batches = (self.layout([], chunk) for chunk in split_chunks(texts, TEXT_BATCH_SIZE))
            return torch.cat([self(batch.to(device))[0].cpu() for batch in batches])

    def profile_vectors(self, histories: Sequence[Sequence[str]]) -> Tensor:
        """`[n, D]` on the CPU, one for each of `histories`, which are a speaker's replies, oldest first."""
        for history in histories:
            check_texts(history, "each history")
        with evaluation_mode(self) as device:
            batches = map(self.layout, split_chunks(histories, max(1, TEXT_BATCH_SIZE // self.settings.history)))
            return torch.cat([self(batch.to(device))[1].cpu() for batch in batches])


def check_texts(texts: Any, name: str) -> None:
    """Raise, naming the parameter `name`, if `texts` has a non-string or is itself a string."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must be a list of strings.")


def split_chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    """Split `items` into chunks of `size`. Empty input gives one empty chunk, so that results keep their shape."""
    return [items[start : start + size] for start in range(0, max(1, len(items)), size)]


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[torch.device]:
    """Run `module` without dropout or gradients, and yield its device."""
    was_training = module.training
    try:
        with torch.no_grad():
            yield next(module.eval().parameters()).device
    finally:
        module.train(was_training)
