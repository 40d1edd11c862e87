"""Seq2Seq with attention."""

from torch import Tensor

from inrole.models.baselines.recurrent import Attentive
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class Seq2Seq(Network):
    """An LSTM encodes the post, and another generates the reply while attending over it. It ignores the speaker."""

    def __init__(self, vocabulary: int = DEFAULT_SIZE, width: int = 128) -> None:
        super().__init__(vocabulary, width)
        self.body = Attentive(width)

    def encode(self, given: NetworkInputs) -> State:
        return self.encode_post(given.post)

    def encode_post(self, post: Tensor) -> State:
        """The initial state for the tokens `post` `[B, T]`."""
        return self.body.encode(self.words(post), is_not_padding(post))

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self.body.forward(state, self.words(tokens))
