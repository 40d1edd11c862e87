"""PerCVAE, after Song et al. (2019), *Exploiting Persona Information for Diverse Generation*."""

import torch
from torch import Tensor, nn

from inrole.models.base import Penalty
from inrole.models.baselines.copying import mix_vocabulary_partitions, to_multi_hot
from inrole.models.baselines.latent import GaussianCode, check_code_size, create_mlp
from inrole.models.baselines.memory import MemoryNetwork, compute_rarity, embed_bags
from inrole.models.baselines.recurrent import Attentive, gather_vectors
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE


class PerCVAE(Network):
    """A conditional VAE with a memory of the speaker's sentences. Its code picks one, whose words a gate can favour.

    Args:
        history: How many of the speaker's latest replies join their persona sentences.
        code: The size of the latent code.
        hops: Of the memory network.
        anneal: The fraction of all steps over which the KL term's weight rises to 1.
    """

    mixes = True

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        history: int = 20,
        code: int = 16,
        hops: int = 3,
        anneal: float = 0.5,
    ) -> None:
        super().__init__(vocabulary, width)
        check_code_size(code)
        self.history = history
        self.latent = code
        self.penalties = {"kl": Penalty(1.0, anneal), "bag_of_words": Penalty(), "choice": Penalty(0.1)}
        self.body = Attentive(width, extra_input_size=code + width)
        self.memory = MemoryNetwork(width, hops)
        self.code = GaussianCode(2 * width, width, code)
        self.chooser = nn.Linear(code + width, width)
        self.bag = create_mlp(code + 2 * width, width, vocabulary)
        self.gate = nn.Linear(width, 2)

    def encode(self, given: NetworkInputs) -> State:
        state = self.body.encode(self.words(given.post), is_not_padding(given.post))
        sentences = gather_vectors(embed_bags(self.words, given.texts), given.sayings)
        memory_mask = is_not_padding(given.sayings)
        retrieved = self.memory(state["summary"], sentences, memory_mask)
        condition = torch.cat([state["summary"], retrieved], 1)
        reply = None if given.reply is None else self.body.encoder.encode_texts(self.words, given.reply)
        code, kl = self.code(condition, reply, given.noise)
        decoder_condition = torch.cat([code, retrieved], 1)

        choice_logits = (sentences @ self.chooser(decoder_condition)[..., None])[..., 0].float() * self.width**-0.5
        choice_logits = choice_logits.masked_fill(~memory_mask, -1e4)
        chosen_indices = given.sayings.gather(1, choice_logits.argmax(1, keepdim=True))[:, 0]
        is_persona_token = to_multi_hot(given.texts[chosen_indices], self.vocabulary)
        state |= {"joined": decoder_condition, "is_persona_token": is_persona_token, "kl": kl}
        if given.reply is not None:
            log_probs = self.bag(torch.cat([code, condition], 1)).float().log_softmax(1)
            reply_log_probs = log_probs.gather(1, given.reply.clamp(min=0))
            state["bag_of_words"] = -(reply_log_probs * is_not_padding(given.reply)).sum(1)
            overlap = self._compute_overlap(given.texts[given.sayings], given.reply)
            choice_loss = nn.functional.cross_entropy(choice_logits, overlap.argmax(1), reduction="none")
            state["choice"] = choice_loss * overlap.any(1)
        return state

    def _compute_overlap(self, sentences: Tensor, reply: Tensor) -> Tensor:
        """`[B, L]`: how much of each sentence `[B, L, T]` the reply has, by rarity. The best is the one to choose."""
        reply_tokens = to_multi_hot(reply, self.vocabulary)
        is_in_reply = reply_tokens.gather(1, sentences.clamp(min=0).flatten(1)).view_as(sentences)
        weights = compute_rarity(sentences)
        return (weights * is_in_reply).sum(2) / weights.square().sum(2).sqrt().clamp(min=1e-6)

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        outputs, state = self.body(state, self.words(tokens))
        logits = mix_vocabulary_partitions(self.words.logits(outputs), self.gate(outputs), state["is_persona_token"])
        return logits, state
