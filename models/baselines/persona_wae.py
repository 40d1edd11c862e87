"""PersonaWAE, after Chan et al. (2019), *Modeling Personalization in Continuous Space for Response Generation*."""

import torch
from torch import Tensor, nn

from inrole.models.base import Penalty
from inrole.models.baselines.latent import Mixture, check_code_size, create_mlp, mmd, sample_gaussian
from inrole.models.baselines.recurrent import Attentive
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import Network, NetworkInputs, State
from inrole.models.scratch.vocabulary import DEFAULT_SIZE
from inrole.models.users import Users

COMPONENTS = 3


class PersonaWAE(Network):
    """A Wasserstein autoencoder whose prior blends a mixture from the post with one from the speaker's vector.

    That vector also reaches the decoder's outputs, through a gate. MMD stands in for the paper's critic.

    Args:
        users: How many of the most frequent speakers get their own embedding.
        code: The size of the latent code.
        mmd_weight: On the MMD between the posterior's codes and the prior's, each concatenated with its condition.
    """

    def __init__(
        self,
        vocabulary: int = DEFAULT_SIZE,
        width: int = 128,
        users: int = 4096,
        code: int = 16,
        mmd_weight: float = 100.0,
    ) -> None:
        super().__init__(vocabulary, width)
        check_code_size(code)
        self.code = code
        self.latent = 3 * code + 2 * COMPONENTS
        self.penalties = {"mmd": Penalty(mmd_weight)}
        self.users = Users(users, width)
        self.body = Attentive(width, extra_input_size=code)
        self.from_post = Mixture(width, code, COMPONENTS)
        self.from_user = Mixture(width, code, COMPONENTS)
        self.blend = nn.Linear(2 * width, 1)
        self.posterior = create_mlp(2 * width, width, 2 * code)
        self.prior_code = nn.Sequential(create_mlp(code, width, code), nn.Tanh())
        self.posterior_code = nn.Sequential(create_mlp(code, width, code), nn.Tanh())
        self.gate = nn.Linear(2 * width, width)

    def encode(self, given: NetworkInputs) -> State:
        state = self.body.encode(self.words(given.post), is_not_padding(given.post))
        user = self.users(given.authors)
        post = state["summary"]
        condition = torch.cat([post, user], 1)
        mixture_noise_size = self.code + COMPONENTS
        post_noise, user_noise, reply_noise = given.noise.split([mixture_noise_size, mixture_noise_size, self.code], 1)
        post_weight = self.blend(condition).sigmoid()
        post_term = post_weight * self.from_post(post, post_noise)
        user_term = (1 - post_weight) * self.from_user(user, user_noise)
        prior = self.prior_code(post_term + user_term)
        # Scoring draws from the prior too: without a density for the codes, Jensen's inequality gives the only bound.
        if given.reply is None or not self.training:
            return state | {"user": user, "joined": prior, "mmd": prior.new_zeros(len(prior))}
        reply = self.body.encoder.encode_texts(self.words, given.reply)
        posterior = self.posterior(torch.cat([post, reply], 1))
        code = self.posterior_code(sample_gaussian(posterior, reply_noise))
        scaled_condition = nn.functional.normalize(condition.detach()) * self.code**0.5 / 2
        distance = mmd(torch.cat([code, scaled_condition], 1), torch.cat([prior, scaled_condition], 1), self.code / 2)
        return state | {"user": user, "joined": code, "mmd": distance}

    def decode(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        outputs, state = self.body(state, self.words(tokens))
        user = state["user"][:, None].expand_as(outputs)
        return outputs + self.gate(torch.cat([outputs, user], 2)).sigmoid() * user, state
