"""The fixed tokens around persona sentences and turns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from inrole.models.inputs.token_ids import mark_unlabelled
from inrole.utils.pii import PLACEHOLDER


@dataclass(frozen=True)
class Template:
    """A prompt is `start`, the sentences, `to_first_query`, then `query to_reply reply stop to_query` repeated.

    Attributes:
        bare_start: Replaces `start` and `to_first_query` when there is no persona.
        to_past_reply: Replaces `to_reply` before earlier replies. Where the two differ, the chat template
            rewrites history, and replies cannot share their context.
        decoder_start: What an encoder-decoder's decoder reads before the reply.
        query_lead, reply_lead: A space that the template puts before a turn. It is tokenized with the turn.
        past_stop: Replaces `stop` after earlier replies, if the chat template ends those with another token.
        after_newline: Texts follow a newline, so they get no start-of-text space from the tokenizer.
    """

    start: list[int]
    to_first_query: list[int]
    bare_start: list[int]
    to_reply: list[int]
    to_past_reply: list[int]
    stop: int
    to_query: list[int]
    decoder_start: Sequence[int] = ()
    query_lead: str = ""
    reply_lead: str = ""
    after_newline: bool = False
    past_stop: int | None = None

    def get_past_stop(self) -> int:
        return self.stop if self.past_stop is None else self.past_stop

    def encode(self, tokenizer: Any, texts: list[str]) -> list[list[int]]:
        """Tokenize `texts` with `tokenizer`. Special tokens in them stay text, and PII placeholders are unlabelled."""
        split_texts = [PLACEHOLDER.split(text) if "[" in text else [text] for text in texts]
        encoded = iter(self._tokenize_texts(tokenizer, [part for parts in split_texts for part in parts]))
        results = []
        for parts in split_texts:
            token_ids = next(encoded)
            for _ in range(len(parts) // 2):  # each placeholder, and the text after it
                token_ids += map(mark_unlabelled, next(encoded))
                token_ids += next(encoded)
            results.append(token_ids)
        return results

    def _tokenize_texts(self, tokenizer: Any, texts: list[str]) -> list[list[int]]:
        """A new list of token ids for each text."""
        prefix = "\n" if self.after_newline else ""
        unique_texts = list(dict.fromkeys(texts))
        prefix_ids, *encoded = tokenizer(
            [prefix, *(prefix + text for text in unique_texts)],
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        ids_by_text = dict(zip(unique_texts, encoded, strict=True))
        return [ids_by_text[text][len(prefix_ids) :] for text in texts]


def create_plain_template(tokenizer: Any, decoder_start: int | None = None) -> Template:
    """Persona and turns joined by the EOS token, as in ORIG.

    Args:
        tokenizer: Provides the BOS and EOS tokens.
        decoder_start: An encoder-decoder's `decoder_start_token_id`, or `None` for a causal model.
    """
    eos_id = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id
    if eos_id is None:
        raise ValueError(f"The tokenizer of {tokenizer.name_or_path} has no eos_token or sep_token to end a reply.")
    bos_ids = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    decoder_start_ids: list[int] = []
    if decoder_start is None:
        start_ids = bos_ids or [eos_id]  # a causal model needs an attention sink that all tokens attend to
    else:
        start_ids = bos_ids
        decoder_start_ids.append(decoder_start)
        adds_bos = tokenizer("a")["input_ids"][:1] == bos_ids
        if adds_bos and bos_ids != [decoder_start]:
            decoder_start_ids += bos_ids
    return Template(
        start=start_ids,
        to_first_query=[eos_id],
        bare_start=[*start_ids, eos_id],
        to_reply=[eos_id],
        to_past_reply=[eos_id],
        stop=eos_id,
        to_query=[],
        decoder_start=decoder_start_ids,
    )


def parse_chat_template(tokenizer: Any) -> Template:
    """Extract the separators of the chat template of `tokenizer`, by rendering it with sentinel messages.

    A reply gets the tokens of a finished assistant turn. A reasoning model's generation prompt differs from those:
    it opens a `<think>` block, or stops before the channel's header.
    """

    def encode_text(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def encode_separator(text: str) -> list[int]:
        """A trailing space is tokenized with the next turn."""
        return encode_text(text.removesuffix(" "))

    roles = ("user", "assistant", "user", "assistant")
    separators = _render_separators(tokenizer, roles)
    if not separators:
        raise ValueError(
            f"The chat template of {tokenizer.name_or_path} does not render each turn once and in order. "
            "Set chat_template to false."
        )
    bare_start, to_past_reply, past_suffix, to_reply, final_suffix = separators
    # Without a system turn at the top, the persona opens the first user turn.
    start, to_first_query = _render_separators(tokenizer, ("system", *roles))[:2] or (bare_start, "\n")

    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    past_stop = tokenizer.eos_token_id
    to_query = past_suffix_ids = encode_separator(past_suffix)
    for index, token_id in enumerate(past_suffix_ids):
        if token_id in special_ids:
            past_stop = token_id
            to_query = past_suffix_ids[index + 1 :]
            break
    stop = next((token_id for token_id in encode_text(final_suffix) if token_id in special_ids), past_stop)
    return Template(
        start=encode_text(start) or [tokenizer.eos_token_id],
        to_first_query=encode_separator(to_first_query) or encode_text("\n"),
        bare_start=encode_separator(bare_start),
        to_reply=encode_separator(to_reply) or [tokenizer.eos_token_id],
        to_past_reply=encode_separator(to_past_reply) or [tokenizer.eos_token_id],
        stop=stop,
        to_query=to_query,
        query_lead=" " if past_suffix.endswith(" ") else "",
        reply_lead=" " if to_reply.endswith(" ") or to_past_reply == to_reply + " " else "",
        after_newline=to_reply.endswith("\n") and encode_text("\na") != encode_text("\n") + encode_text("a"),
        past_stop=None if past_stop == stop else past_stop,
    )


def _render_separators(tokenizer: Any, roles: Sequence[str]) -> list[str]:
    """The text before, between and after messages of `roles`. Empty if the template rejects, drops or reorders any."""
    messages = [{"role": role, "content": f"@{index}@"} for index, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=False, enable_thinking=False
        )
    except TemplateError:
        return []
    parts = re.split(r"@(\d)@", text)
    is_in_order = parts[1::2] == [str(index) for index in range(len(roles))]
    return parts[::2] if is_in_order else []
