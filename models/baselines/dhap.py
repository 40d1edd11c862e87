"""DHAP, after Ma et al. (2021), *One Chatbot Per Person*."""

import torch
from torch import Tensor, nn

from inrole.models.baselines.attention import TransformerLayer, compute_attention_weights, encode_positions, read_memory
from inrole.models.baselines.copying import mix_copy_distribution
from inrole.models.baselines.memory import embed_bags
from inrole.models.baselines.recurrent import Attentive, gather_vectors, get_compaction_order
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.ops.length_buckets import run_in_buckets
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class DHAP(Network):
    """A general and a dynamic profile from the speaker's history, and a decoder that can copy from it.

    Args:
        history: How many of the speaker's latest replies it reads, each with its post.
        text_tokens: Each is truncated to this many tokens.
        layers: Of the Transformer that reads those replies as one sequence.
        heads: Of its attention.
    """

    mixes = True
    reads_prompts = True

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        history: int = 15,
        text_tokens: int = 20,
        layers: int = 1,
        heads: int = 4,
    ) -> None:
        super().__init__(vocabulary, width)
        self.history = history
        self.text_tokens = text_tokens
        self.summary = nn.Parameter(torch.randn(1, 1, width))
        self.layers = nn.ModuleList(TransformerLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.personalise = nn.Linear(width, width)
        self.body = Attentive(width, extra_output_size=2 * width)
        self.memory_query = nn.Linear(width, width, bias=False)
        self.copy_query = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 2)

    def encode(self, given: NetworkInputs) -> State:
        # Concatenate each row's history into one sequence, with its padding on the right.
        source_ids = given.texts[given.sayings].flatten(1)
        max_length = max(1, int(is_not_padding(source_ids).sum(1).max()))
        order = get_compaction_order(source_ids)[:, :max_length]
        source_ids = source_ids.gather(1, order)
        source_mask = is_not_padding(source_ids)
        memory_mask = is_not_padding(given.sayings)
        slot_indices = order // given.texts.shape[1]
        token_offsets = order % given.texts.shape[1]

        newer_counts = (memory_mask.sum(1, keepdim=True) - memory_mask.cumsum(1)).gather(1, slot_indices)
        positions = torch.cat([encode_positions(ids, self.width)[..., ::2] for ids in (newer_counts, token_offsets)], 2)
        general_profile, source_states = self._encode_history(self.words(source_ids) + positions, source_mask)

        # A memory slot's value is the mean state of a reply's tokens. Its key is its post, or else the reply.
        in_slot = nn.functional.one_hot(slot_indices, memory_mask.shape[1]).mT * source_mask[:, None]
        values = (in_slot / in_slot.sum(2, keepdim=True).clamp(min=1)) @ source_states
        key_indices = given.prompts.where(is_not_padding(given.prompts), given.sayings)
        keys = gather_vectors(embed_bags(self.words, given.texts), key_indices)

        post_embeddings = self.words(given.post) + self.personalise(general_profile)
        return self.body.encode(post_embeddings, is_not_padding(given.post)) | {
            "general": general_profile,
            "keys": keys,
            "values": values,
            "in_memory": memory_mask,
            "tokens": source_states,
            "sources": source_ids,
        }

    def _encode_history(self, embeddings: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The summary token's state `[B, 1, D]`, which is the general profile, and the others' `[B, K, D]`."""
        embeddings = torch.cat([self.summary.expand(len(padding_mask), -1, -1), embeddings], 1)
        padding_mask = nn.functional.pad(padding_mask, (1, 0), value=True)

        def encode_bucket(rows: Tensor | slice, length: int) -> Tensor:
            states = embeddings[rows, :length]
            for layer in self.layers:
                states = layer(states, padding_mask[rows, :length])
            return self.norm(states)  # type: ignore[no-any-return]

        max_length = padding_mask.shape[1]
        states = run_in_buckets(encode_bucket, padding_mask.sum(1), max_length)
        general_profile, source_states = states.split([1, max_length - 1], 1)
        return general_profile, source_states

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        outputs, state = self.body.decoder(state, self.words(tokens))
        dynamic_profile = read_memory(self.memory_query(outputs), state["keys"], state["in_memory"], state["values"])
        outputs = self.body.attend_to_post(state, outputs, state["general"].expand_as(outputs), dynamic_profile)
        source_ids = state["sources"]
        attention = compute_attention_weights(self.copy_query(outputs), state["tokens"], is_not_padding(source_ids))
        return mix_copy_distribution(self.words.logits(outputs), self.gate(outputs), attention, source_ids), state
