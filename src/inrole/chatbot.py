"""The inference API: generating, streaming and scoring replies."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from inrole.models import Decoding, DialogueModel, HFDialogueModel
from inrole.models.checkpoint import load_model, load_stock_model, save_model
from inrole.models.generation.prompts import Prompt, build_prompt_batch, iter_prompt_batches
from inrole.models.generation.ranking import CandidateRanker
from inrole.models.generation.selection import generate_best_replies
from inrole.models.generation.streaming import TokenStream
from inrole.models.hf.precision import convert_weights, restore_weights, round_to_bf16
from inrole.models.hf.probe import is_accurate_in_bf16
from inrole.models.hub import find_saved_model, resolve_stock_name
from inrole.models.inputs.chat_messages import Turns, parse_turns
from inrole.models.speaker.encoder import check_texts
from inrole.models.speaker.identity import History, Identity

Texts = Sequence[str]

log = logging.getLogger(__name__)


class Chatbot:
    """Generates and scores replies, with the token layout that the model was trained on.

    Its methods share these arguments:

    - `turns`: the conversation so far, oldest first. Either texts that alternate and end with the partner's, or
      `{"role", "content"}` messages, whose system messages have a persona sentence a line.
    - `persona`: sentences about the speaker. `None` uses the persona stored in an export.
    - `history`: the speaker's replies before this conversation, oldest first. The speaker need not be in the training
      data. `None` uses the history stored in an export. For a baseline that also takes the queries of those replies or
      the speaker's name, pass an `inrole.models.Past`.
    - `knowledge`: sentences that ground this one reply.
    - `**decoding`: fields of `inrole.models.Decoding`. The default is the decoding that the model was trained with,
      and otherwise greedy search. An option that is not about length, count or seed replaces all of that default.

    Args:
        model: A model in memory, such as `ResponseGenerator.model`.
        identity: The default persona and history.
    """

    def __init__(self, model: DialogueModel, identity: Identity | None = None) -> None:
        self.model = model
        self.identity = identity
        self._exact_weights: dict[torch.Tensor, torch.Tensor] = {}

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None, bf16: bool | None = None) -> Self:
        """Load a model.

        Args:
            path: A checkpoint, a saved directory or a Hub name; or a stock Hugging Face model's name or directory.
            device: By default an accelerator, if there is one.
            bf16: Run a Hugging Face model in bf16, by default on a GPU with native bf16.
                A model that fails a check against fp32 runs in fp32. `save` still writes the weights that were loaded.
        """
        device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if bf16 is None:
            bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        half = bf16 or device.type == "cuda"
        model_path = find_saved_model(path)
        model = load_model(model_path, half=half) if model_path else load_stock_model(resolve_stock_name(path), half)
        # Merging would round the updates of a 16-bit base, and dequantize a 4-bit one.
        if model.adapter and model.network.dtype == torch.float32 and not model.adapter.settings.load_in_4bit:
            model.merge_lora()
        bot = cls(model, Identity.load(model_path) if model_path else None)
        if bf16 and isinstance(model, HFDialogueModel):
            bot._exact_weights = round_to_bf16(model.network)
        model.to(device).eval()
        if bf16 and isinstance(model, HFDialogueModel) and not is_accurate_in_bf16(model.network):
            log.warning("Running %s in fp32, since bf16 changes its predictions.", path)
            for weight, values in bot._exact_weights.items():
                weight.data = values.to(device)
            bot._exact_weights = {}
            convert_weights(model.network, torch.float32)
        return bot

    def use_exact_weights(self) -> AbstractContextManager[None]:
        """A context in which the model has the weights that were loaded, if `load` rounded them to bf16."""
        return restore_weights(self._exact_weights)

    def save(self, directory: str | Path) -> None:
        """Write the model to a new `directory`, which `load` reads on any machine."""
        with self.use_exact_weights():
            save_model(self.model, directory, self.identity.to_files() if self.identity else {})

    def reply(
        self,
        turns: Turns,
        persona: Texts | None = None,
        history: History | None = None,
        *,
        knowledge: Texts = (),
        **decoding: Any,
    ) -> str:
        """Generate the next turn. `generate_replies` returns several.

        Args:
            turns: The conversation so far.
            persona: Sentences about the speaker.
            history: The speaker's earlier replies.
            knowledge: Sentences that ground the reply.
            **decoding: Fields of `inrole.models.Decoding`.
        """
        return self.generate_replies([turns], [persona], [history], knowledge=[knowledge], **decoding)[0][0]

    def generate_replies(
        self,
        conversations: Sequence[Turns],
        personas: Sequence[Texts | None] | None = None,
        histories: Sequence[History | None] | None = None,
        *,
        knowledge: Sequence[Texts] | None = None,
        **decoding: Any,
    ) -> list[list[str]]:
        """Return `num_return_sequences` next turns for each conversation, generated in batches.

        Args:
            conversations: The `turns` of each. Those of one speaker that continue one another share their prefix.
            personas: The `persona` of each.
            histories: The `history` of each.
            knowledge: The `knowledge` of each.
            **decoding: Fields of `inrole.models.Decoding`.
        """
        settings = Decoding.from_options(decoding, self.model.decoding_defaults)
        prompts = self.create_prompts(conversations, personas, histories, settings.selects, knowledge)
        replies: dict[int, list[str]] = {}
        for batch in iter_prompt_batches(self.model, prompts):
            texts = generate_best_replies(self.model.prefill(batch.to(self.model.device)), settings)
            replies.update(zip((example.dialogue for example in batch.examples), texts, strict=True))
        return [replies[index] for index in range(len(prompts))]

    def score_replies(
        self,
        candidates: Texts,
        turns: Turns,
        persona: Texts | None = None,
        history: History | None = None,
        *,
        knowledge: Texts = (),
    ) -> list[float]:
        """Return the scores behind hits@1, from mutual information and any ranking head. Higher is better.

        Args:
            candidates: Possible next turns.
            turns: The conversation so far.
            persona: Sentences about the speaker.
            history: The speaker's earlier replies.
            knowledge: Sentences that ground the reply.
        """
        check_texts(candidates, "candidates")
        [prompt] = self.create_prompts([turns], [persona], [history], knowledge=[knowledge])
        [values] = CandidateRanker(self.model)(build_prompt_batch(self.model, prompt), [candidates])
        return values.scores.tolist()

    def log_prob(
        self,
        reply: str,
        turns: Turns,
        persona: Texts | None = None,
        history: History | None = None,
        *,
        knowledge: Texts = (),
    ) -> float:
        """Return the natural log-probability of a reply, summed over its tokens and the EOS token.

        Args:
            reply: The next turn, to be scored.
            turns: The conversation so far.
            persona: Sentences about the speaker.
            history: The speaker's earlier replies.
            knowledge: Sentences that ground the reply.
        """
        [prompt] = self.create_prompts([turns], [persona], [history], knowledge=[knowledge])
        batch = build_prompt_batch(self.model, prompt, reply)
        targets = batch.labels.targets
        layout = self.model.layout
        if targets[-1] != layout.template.stop:
            raise ValueError(
                f"The reply is too long to score: only {len(targets)} tokens of it fit, with "
                f"max_positions={layout.max_positions}."
            )
        return float(self.model.log_probs(batch.to(self.model.device)).sum())

    def chat(self, persona: Texts | None = None, history: History | None = None, **decoding: Any) -> Chat:
        """Start a conversation that streams its replies.

        Args:
            persona: Sentences about the speaker.
            history: The speaker's earlier replies.
            **decoding: Fields of `inrole.models.Decoding`.
        """
        settings = Decoding.from_options(decoding, self.model.decoding_defaults)
        [prompt] = self.create_prompts([[]], [persona], [history], settings.selects)
        return Chat(self.model, prompt.identity, settings)

    def create_prompts(
        self,
        conversations: Sequence[Turns],
        personas: Sequence[Texts | None] | None = None,
        histories: Sequence[History | None] | None = None,
        selects: bool = False,
        knowledge: Sequence[Texts] | None = None,
    ) -> list[Prompt]:
        """Validate the arguments of `generate_replies`, and encode each distinct speaker once.

        Args:
            conversations: The `turns` of each.
            personas: The `persona` of each.
            histories: The `history` of each.
            selects: Keep what `best_of` reads of a history.
            knowledge: The `knowledge` of each.
        """
        missing = [None] * len(conversations)
        personas = missing if personas is None else personas
        histories = missing if histories is None else histories
        knowledge = [()] * len(conversations) if knowledge is None else knowledge
        for name, values in (("personas", personas), ("histories", histories), ("knowledge", knowledge)):
            if len(values) != len(conversations):
                raise ValueError(
                    f"{name} needs an item for each of the {len(conversations)} conversations, not {len(values)}."
                )
        self.model.eval()
        identities: dict[str, Identity] = {}
        prompts = []
        for conversation, persona, history, sentences in zip(
            conversations, personas, histories, knowledge, strict=True
        ):
            check_texts(sentences, "knowledge")
            check_texts(persona or (), "persona")
            system_lines, turns = parse_turns(conversation)
            if system_lines:
                persona = [*(persona or ()), *system_lines]
            key = repr((persona, history))
            if key not in identities:
                identities[key] = self._resolve_identity(persona, history, selects)
            prompts.append(Prompt(identities[key], turns, sentences))
        return prompts

    def _resolve_identity(self, persona: Texts | None, history: History | None, selects: bool) -> Identity:
        """Build the identity from the arguments, with the stored identity's values for those that are `None`."""
        requested = Identity.from_history(self.model, persona or (), history or (), selects)
        stored = self.identity
        if stored is None:
            return requested
        has_stored_history = stored.pool or stored.past or stored.soft_tokens is not None
        identity = stored if history is None and has_stored_history else requested
        return replace(identity, persona=stored.persona if persona is None else requested.persona)


class Chat:
    """A conversation. Each turn reuses the previous turn's KV cache, so the weights must not change meanwhile.

    Attributes:
        turns, identity, decoding: They may be changed between replies.
    """

    def __init__(self, model: DialogueModel, identity: Identity, decoding: Decoding) -> None:
        self.model = model
        self.identity = identity
        self.decoding = decoding
        self.turns: list[str] = []
        self._knowledge: Texts = ()
        self._stream = TokenStream(model)

    def say(self, text: str, knowledge: Texts = ()) -> Iterator[str]:
        """Stream the reply to `text`, grounded in `knowledge`. Both texts join `turns` once the reply is complete."""
        check_texts(knowledge, "knowledge")
        self._knowledge = knowledge
        return self._stream_reply([*self.turns, text])

    def retry(self) -> Iterator[str]:
        """Stream a replacement for the last reply. It differs only when sampling."""
        if not self.turns:
            raise ValueError("There is no reply to retry yet.")
        if self.decoding.seed is not None:
            self.decoding = replace(self.decoding, seed=self.decoding.seed + 1)
        return self._stream_reply(self.turns[:-1])

    def reset(self) -> None:
        """Clear the turns, and keep the speaker."""
        self.turns = []

    def _stream_reply(self, turns: list[str]) -> Iterator[str]:
        reply = ""
        check_texts(turns, "turns")
        batch = build_prompt_batch(self.model, Prompt(self.identity, turns, self._knowledge))
        for delta in self._stream.generate_text(batch, self.decoding):
            reply += delta
            yield delta
        self.turns = [*turns, reply]
