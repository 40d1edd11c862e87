"""ReCoSa-P, after Zhang et al. (2019), *ReCoSa: Detecting the Relevant Contexts with Self-Attention*."""

import torch
from torch import Tensor, nn

from inrole.models.baselines.attention import TransformerLayer, encode_positions
from inrole.models.baselines.recurrent import TextEncoder, encode_utterances
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class ReCoSa(Network):
    """An LSTM gives each utterance a vector. A Transformer relates those, and its decoder attends over them.

    Args:
        history: How many of the speaker's latest replies, each with its post, stand in for the dialogue.
        layers: Of the Transformer's encoder, and of its decoder.
        heads: Of each attention.
    """

    reads_prompts = True

    def __init__(
        self, vocabulary: int = DEFAULT_SIZE, width: int = 128, history: int = 20, layers: int = 1, heads: int = 4
    ) -> None:
        super().__init__(vocabulary, width)
        if layers < 1:
            raise ValueError(f"layers must be at least 1, not {layers}.")
        self.history = history
        self.encoder = TextEncoder(width)
        self.context = nn.ModuleList(TransformerLayer(width, heads) for _ in range(layers))
        self.decoder = nn.ModuleList(TransformerLayer(width, heads, decoder=True) for _ in range(layers))
        self.utterance_norm = nn.LayerNorm(width)
        self.context_norm = nn.LayerNorm(width)
        self.out = nn.LayerNorm(width)

    def _get_decoder_layers(self) -> list[TransformerLayer]:
        return list(self.decoder)  # type: ignore[arg-type]

    def encode(self, given: NetworkInputs) -> State:
        vectors, padding_mask = encode_utterances(self.encoder, self.words, given)
        # Counted back from the post, so that its position does not depend on the history's length.
        position_ids = padding_mask.sum(1, keepdim=True) - padding_mask.cumsum(1)
        vectors = self.utterance_norm(vectors) + encode_positions(position_ids, self.width)
        for layer in self.context:
            vectors = layer(vectors, padding_mask)
        vectors = self.context_norm(vectors)
        state = {"padding_mask": padding_mask}
        for index, decoder_layer in enumerate(self._get_decoder_layers()):
            assert decoder_layer.cross
            state[f"memory{index}"] = decoder_layer.cross.pairs(vectors)
            state[f"past{index}"] = state[f"memory{index}"][:, :0]
        return state

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        position_ids = state["past0"].shape[1] + torch.arange(tokens.shape[1], device=tokens.device)
        vectors = self.words(tokens) + encode_positions(position_ids, self.width)
        state = dict(state)
        for index, layer in enumerate(self._get_decoder_layers()):
            vectors, state[f"past{index}"] = layer.decode(
                vectors, state[f"past{index}"], state[f"memory{index}"], state["padding_mask"]
            )
        return self.out(vectors), state
