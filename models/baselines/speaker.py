"""The Speaker model, after Li et al. (2016), *A Persona-Based Neural Conversation Model*."""

from torch import Tensor

from inrole.models.baselines.recurrent import Attentive
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE
from inrole.models.users import Users


class SpeakerModel(Network):
    """Seq2Seq with an embedding for each speaker, which is concatenated to every input of the decoder.

    Args:
        users: How many of the most frequent speakers get their own embedding.
    """

    def __init__(self, vocabulary: int = DEFAULT_SIZE, width: int = 128, users: int = 4096) -> None:
        super().__init__(vocabulary, width)
        self.users = Users(users, width)
        self.body = Attentive(width, extra_input_size=width)

    def encode(self, given: NetworkInputs) -> State:
        state = self.body.encode(self.words(given.post), is_not_padding(given.post))
        return state | {"joined": self.users(given.authors)}

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self.body.forward(state, self.words(tokens))
