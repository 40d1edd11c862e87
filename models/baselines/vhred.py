"""VHRED-P, after Serban et al. (2017), *A Hierarchical Latent Variable Encoder-Decoder Model*."""

import torch
from torch import Tensor, nn

from inrole.models.base import Penalty
from inrole.models.baselines.latent import GaussianCode, check_code_size
from inrole.models.baselines.recurrent import LSTM, Decoder, TextEncoder, encode_utterances
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class VHRED(Network):
    """One LSTM encodes each utterance, and a second their vectors. Its output and a code extend each decoder input.

    Args:
        history: How many of the speaker's latest replies, each with its post, stand in for the dialogue.
        code: The size of the latent code.
        anneal: The fraction of all steps over which the KL term's weight rises to 1.
        word_dropout: The fraction of the decoder's inputs that training drops, so that it needs the code.
    """

    reads_prompts = True

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        history: int = 20,
        code: int = 16,
        anneal: float = 0.5,
        word_dropout: float = 0.25,
    ) -> None:
        super().__init__(vocabulary, width)
        check_code_size(code)
        self.history = history
        self.latent = code
        self.word_dropout = word_dropout
        self.penalties = {"kl": Penalty(1.0, anneal)}
        self.encoder = TextEncoder(width)
        self.dialogue = LSTM(width, width)
        self.code = GaussianCode(width, width, code)
        self.decoder = Decoder(width, extra_input_size=width + code)
        self.out = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1))

    def encode(self, given: NetworkInputs) -> State:
        vectors, padding_mask = encode_utterances(self.encoder, self.words, given)
        dialogue_states, _ = self.dialogue(vectors)
        last_indices = padding_mask.sum(1)[:, None, None] - 1
        context = dialogue_states.take_along_dim(last_indices, 1)[:, 0]
        reply = None if given.reply is None else self.encoder.encode_texts(self.words, given.reply)
        code, kl = self.code(context, reply, given.noise)
        return {"hidden": self.decoder.start(context), "joined": torch.cat([context, code], 1), "kl": kl}

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        vectors = self.words(tokens)
        if self.training:
            vectors = vectors * (torch.rand_like(vectors[..., :1]) >= self.word_dropout)
        outputs, state = self.decoder(state, vectors)
        return self.out(outputs), state
