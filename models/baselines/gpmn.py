"""The generative profile memory network, after Zhang et al. (2018), *Personalizing Dialogue Agents*."""

import torch
from torch import Tensor, nn

from inrole.models.baselines.attention import read_memory
from inrole.models.baselines.memory import embed_bags
from inrole.models.baselines.recurrent import Attentive, gather_vectors
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class GPMN(Network):
    """Seq2Seq with a memory of the speaker's sentences. What one step retrieves is part of the next step's input.

    Args:
        history: How many of the speaker's latest replies join their persona sentences.
    """

    def __init__(self, vocabulary: int = DEFAULT_SIZE, width: int = 128, history: int = 20) -> None:
        super().__init__(vocabulary, width)
        self.history = history
        self.body = Attentive(width, extra_input_size=width)
        self.keys = nn.Linear(width, width, bias=False)

    def encode(self, given: NetworkInputs) -> State:
        memory = gather_vectors(embed_bags(self.words, given.texts), given.sayings)
        state = self.body.encode(self.words(given.post), is_not_padding(given.post))
        return state | {"keys": self.keys(memory), "memory": memory, "in_memory": is_not_padding(given.sayings)}

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        output, cell = state["hidden"].float().chunk(2, 1)
        # The LSTM's own weights, a step at a time. Its fused kernel is slow to start.
        weights = self.body.decoder.lstm.all_weights[0]
        outputs = []
        for embedding in self.words(tokens).unbind(1):
            retrieved = read_memory(output[:, None], state["keys"], state["in_memory"], state["memory"])[:, 0]
            output, cell = torch.lstm_cell(torch.cat([embedding, retrieved], 1), (output, cell), *weights)
            outputs.append(output)
        hidden_states = self.body.attend_to_post(state, torch.stack(outputs, 1))
        return hidden_states, state | {"hidden": torch.cat([output, cell], 1)}
