"""Maximum mutual information, after Li et al. (2016), *A Diversity-Promoting Objective Function*.

Each trains a `Seq2Seq` and, beside it, a second model that shares no weight with it and serves only in decoding.
"""

from torch import Tensor

from inrole.models.base import Penalty
from inrole.models.baselines.recurrent import Decoder
from inrole.models.baselines.seq2seq import Seq2Seq
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class LanguageModel(Network):
    """An unconditional LSTM language model over replies."""

    def __init__(self, vocabulary: int = DEFAULT_SIZE, width: int = 128) -> None:
        super().__init__(vocabulary, width)
        self.decoder = Decoder(width)

    def encode(self, given: NetworkInputs) -> State:
        return {"hidden": self.decoder.start(self.words.weight.new_zeros(len(given.post), self.width))}

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self.decoder.forward(state, self.words(tokens))


class AntiLM(Seq2Seq):
    """Scores tokens by `log p(token | post) - weight * log p(token)`, which penalises what would follow any post.

    Args:
        weight: λ.
        first_tokens: How many initial tokens are penalised. Penalising later ones makes replies ungrammatical.
        length_bonus: Added for each token.
    """

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        weight: float = 0.5,
        first_tokens: int = 5,
        length_bonus: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width)
        self.weight = weight
        self.first_tokens = first_tokens
        self.length_bonus = length_bonus
        self.language = LanguageModel(vocabulary, width)
        self.penalties = {"language_nll": Penalty()}

    def encode(self, given: NetworkInputs) -> State:
        language_state = self.language.encode(given)
        state = super().encode(given) | {"language": language_state["hidden"]}
        if given.reply is not None:
            state["language_nll"] = self.language.nll(language_state, given.reply)
        return state

    def step(self, state: State, tokens: Tensor, written: int) -> tuple[Tensor, State]:
        scores, state = super().step(state, tokens, written)
        if written < self.first_tokens:
            language_scores, language_state = self.language.step({"hidden": state["language"]}, tokens, written)
            scores = scores - self.weight * language_scores
            state = state | {"language": language_state["hidden"]}
        return scores + self.length_bonus, state


class BidirectionalMMI(Seq2Seq):
    """Reranks the best replies by `(1 - weight) * log p(reply | post) + weight * log p(post | reply)`.

    Args:
        weight: λ.
        candidates: How many replies are reranked: beams, or samples if decoding samples.
        length_bonus: Added for each token.
    """

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        weight: float = 0.5,
        candidates: int = 16,
        length_bonus: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width)
        self.weight = weight
        self.candidates = candidates
        self.length_bonus = length_bonus
        self.reverse = Seq2Seq(vocabulary, width)
        self.penalties = {"reverse_nll": Penalty()}

    def encode(self, given: NetworkInputs) -> State:
        state = super().encode(given) | {"post_ids": given.post}
        if given.reply is not None:
            state["reverse_nll"] = self.reverse.nll(self.reverse.encode_post(given.reply), given.post)
        return state

    def rerank(self, state: State, replies: Tensor, scores: Tensor) -> Tensor:
        reverse_log_probs = -self.reverse.nll(self.reverse.encode_post(replies), state["post_ids"])
        lengths = is_not_padding(replies).sum(1)
        return (1 - self.weight) * scores + self.weight * reverse_log_probs + self.length_bonus * lengths
