"""Decoding settings, and the selection of the next token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

# The options that say how much to generate, and not how to select it. Giving one keeps a model's other defaults.
_LENGTH_OPTIONS = ("max_new_tokens", "min_new_tokens", "stop_strings", "num_return_sequences")
_PENALTY_OPTIONS = ("repetition_penalty", "no_repeat_ngram_size", "penalize_prompt", "cache_weight")
_POSITIVE_OPTIONS = (
    *("max_new_tokens", "num_beams", "top_k", "top_p"),
    *("repetition_penalty", "num_return_sequences", "best_of"),
)
_NON_NEGATIVE_OPTIONS = ("temperature", "no_repeat_ngram_size", "min_new_tokens", "min_p", "cache_weight")
_ALWAYS_DESCRIBED = ("max_new_tokens", "num_beams", "length_penalty")


@dataclass(frozen=True)
class Decoding:
    """How replies are generated. The default is greedy search. An option that `generate` has means the same here.

    Args:
        max_new_tokens: The maximum length of a reply. A reply also ends at the model's last position.
        num_beams: Beam search with this many beams, if above 1.
        length_penalty: Beams are ranked by `log_probability / length ** length_penalty`.
        top_k: Sample from the k most probable tokens.
        top_p: Sample from the most probable tokens that have this cumulative probability, after `top_k`.
        temperature: Sample from the logits divided by this. 0 turns sampling off.
        do_sample: Whether to sample. By default, true if `top_k`, `top_p`, `min_p`, `temperature` or `best_of` is set.
        seed: Seeds the sampling, and a variational model's latent code. By default it is drawn from torch's generator.
        min_p: Sample from the tokens that have at least this fraction of the highest probability.
        repetition_penalty: Above 1, lowers the scores of the tokens that have occurred.
        no_repeat_ngram_size: No n-gram of this many tokens occurs twice.
        penalize_prompt: Those two count a causal model's prompt. If false, a reply may quote its persona.
        min_new_tokens: No EOS token is generated before this many tokens.
        stop_strings: A reply ends with the token that completes one of these.
        num_return_sequences: The number of samples or beams for each reply.
        logits_processor: Callables from `input_ids`, padded on the left, and `scores` to scores. A sequence's row
            changes as others finish.
        best_of: Draw this many samples, or beams if `num_beams` is set, and select by the weighted sum of four scores.
        ranking_weight: The weight of the ranking head's score, if the model has that head.
        profile_weight: The weight of the cosine with the speaker's profile, if there is one.
        likelihood_weight: The weight of the mean log-probability. It is 1 if no other score is available.
        consensus_weight: The weight of the mean word F1 with the other candidates, as in minimum Bayes risk decoding.
        cache_weight: Multiplies the bias of the model's n-gram cache. Above 1, replies use more of the speaker's words.
    """

    max_new_tokens: int = 64
    num_beams: int = 1
    length_penalty: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    do_sample: bool | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    penalize_prompt: bool = True
    min_new_tokens: int | None = None
    stop_strings: list[str] | str | None = None
    num_return_sequences: int = 1
    logits_processor: list[LogitsProcessor] | None = None
    best_of: int = 1
    ranking_weight: float = 1.0
    profile_weight: float = 5.0
    likelihood_weight: float = 0.0
    cache_weight: float = 1.0
    consensus_weight: float = 0.0

    def __post_init__(self) -> None:
        for name in _POSITIVE_OPTIONS:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, got {value}.")
        for name in _NON_NEGATIVE_OPTIONS:
            value = getattr(self, name)
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}.")
        for name, value in (("top_p", self.top_p), ("min_p", self.min_p)):
            if value is not None and value > 1:
                raise ValueError(f"{name} must be at most 1, got {value}.")
        if not all(isinstance(text, str) and text for text in self.get_stop_strings()):
            raise ValueError(f"stop_strings must be non-empty strings, got {self.stop_strings!r}.")
        if self.samples and self.num_beams > 1:
            raise ValueError(
                f"Choose beam search or sampling, not both: got num_beams={self.num_beams} with "
                f"do_sample={self.do_sample}, top_k={self.top_k}, top_p={self.top_p}, min_p={self.min_p} and "
                f"temperature={self.temperature}. To turn sampling off, set do_sample to false."
            )
        if not self.samples and self.num_return_sequences > self.num_beams:
            raise ValueError(
                f"Without sampling, num_return_sequences must be at most num_beams={self.num_beams}, "
                f"got {self.num_return_sequences}."
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """Build the settings from keyword arguments.

        Args:
            options: Fields of this class. An unknown name raises `TypeError`.
            defaults: A model's `decoding_defaults`. They apply unless `options` says how to select tokens or replies.
        """
        known_names = [field.name for field in fields(cls)]
        for name in (*options, *defaults):
            if name not in known_names:
                raise TypeError(f"{name!r} is not a decoding option. The options are {', '.join(known_names)}.")
        keeps_defaults = all(name in (*_LENGTH_OPTIONS, "seed") for name in options)
        return cls(**{**defaults, **options}) if keeps_defaults else cls(**options)

    def describe_options(self) -> dict[str, Any]:
        """The options as plain data, without most of those that have their default."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        described = {
            name: value
            for name, value in values.items()
            if name in _ALWAYS_DESCRIBED or value != getattr(Decoding, name)
        }
        if self.logits_processor is not None:
            described["logits_processor"] = [type(processor).__name__ for processor in self.logits_processor]
        return described

    def to_defaults(self) -> dict[str, Any]:
        """What a model stores as its `decoding_defaults`: the penalties and, under `best_of`, how it selects."""
        options = self.describe_options()
        if self.selects:
            return {name: options[name] for name in options if name not in (*_LENGTH_OPTIONS, "logits_processor")}
        return {name: options[name] for name in _PENALTY_OPTIONS if name in options}

    def without_sampling(self) -> Self:
        """A deterministic copy, which generates one reply and selects nothing."""
        sampling_options: dict[str, Any] = dict.fromkeys(
            ("top_k", "top_p", "min_p", "temperature", "do_sample", "seed")
        )
        return replace(self, **sampling_options, best_of=1, num_return_sequences=1)

    def get_stop_strings(self) -> list[str]:
        """`stop_strings` as a list."""
        return [self.stop_strings] if isinstance(self.stop_strings, str) else list(self.stop_strings or ())

    @property
    def samples(self) -> bool:
        """Whether tokens are sampled."""
        if self.temperature == 0:
            return False
        if self.do_sample is not None:
            return self.do_sample
        if self.best_of > 1:
            return self.num_beams == 1
        return any((self.top_k, self.top_p, self.min_p, self.temperature))

    @property
    def candidate_count(self) -> int:
        """The number of sequences that are generated for each reply."""
        count = max(self.best_of, self.num_return_sequences)
        return count if self.samples else min(count, self.num_beams)

    @property
    def selects(self) -> bool:
        """Whether the candidates are ranked after they are generated."""
        return self.best_of > 1 and self.candidate_count > 1

    def draw_noise(self, keys: Sequence[Sequence[int]], step_count: int, sample_count: int = 1) -> Tensor:
        """Return numbers for `select_next_token`: `draw_uniform`'s, or zeros if greedy.

        Args:
            keys: For each reply, the integers that seed its samples.
            step_count: The number of columns.
            sample_count: The number of consecutive rows for each reply.
        """
        sample_keys = [(*key, 0, index) if index else key for key in keys for index in range(sample_count)]
        if self.samples:
            return draw_uniform(self.seed, sample_keys, step_count)
        return torch.zeros(len(sample_keys), step_count)

    def select_next_token(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return the tokens `[R]` for `logits` `[R, V]`. Sampling inverts the CDF at the uniform `noise` `[R]`."""
        if not self.samples:
            return _compute_argmax(logits)
        probs, tokens = self._compute_candidate_probs(logits / (self.temperature or 1.0))
        if self.min_p:
            probs = probs.where(probs >= self.min_p * probs.amax(-1, keepdim=True), 0)
        cumulative_probs = probs.cumsum(-1)
        # Above 0, so that a first token without probability is never selected.
        thresholds = noise[:, None].clamp(min=1e-30) * cumulative_probs[:, -1:]
        sampled_indices = torch.searchsorted(cumulative_probs, thresholds)
        return (sampled_indices if tokens is None else tokens.gather(-1, sampled_indices)).squeeze(-1)

    def _compute_candidate_probs(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The probabilities that `top_k` and `top_p` keep, and their tokens, or None for the unsorted vocabulary."""
        vocabulary_size = logits.shape[-1]
        top_p = self.top_p or 1.0
        if self.top_k:
            top_logits, tokens = logits.topk(min(self.top_k, vocabulary_size))
            probs = top_logits.softmax(-1)
        elif top_p < 1:
            # Less probable tokens sum to under `1 - top_p`, so they are outside the nucleus and need no sorting.
            probs = logits.softmax(-1)
            if probs.is_cpu:
                probs, tokens = probs.topk(int((probs >= (1 - top_p) / vocabulary_size).sum(-1).max()))
            else:  # where counting them would synchronize with the host
                probs, tokens = probs.sort(descending=True)
        else:
            return logits.softmax(-1), None
        if top_p < 1:
            probs = probs.where(probs.cumsum(-1) - probs < top_p, 0)
        return probs, tokens


def _compute_argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # where numpy's argmax is ten times as fast as torch's
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


def draw_uniform(seed: int | None, keys: Sequence[Sequence[int]], count: int) -> Tensor:
    """Return `[len(keys), count]` uniform random numbers that do not depend on the batch or the rank.

    Args:
        seed: The seed for all rows. If None, it is drawn from torch's generator.
        keys: For each reply, the integers that seed its row together with `seed`.
        count: The number of values in a row.
    """
    seed = int(torch.randint(2**31, ())) if seed is None else seed % 2**64
    rows = [np.random.default_rng([seed, *key]).random(count, np.float32) for key in keys]
    return torch.from_numpy(np.stack(rows))
