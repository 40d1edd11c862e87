"""The peers of `pretrain`: both stages as the paper describes them, each history encoded separately.

They get the same token ids as inrole, and sort them by length to minimize padding.
"""

from copy import deepcopy

import torch
from measure import create_autocast
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.models import Batch, SpeakerEncoder
from inrole.models.inputs.histories import ContrastiveBatch, HistoryBatch

History = list[Tensor | None]


def _unpad_texts(histories: HistoryBatch) -> list[Tensor | None]:
    """Each text's token ids, followed by `None`, which the padding index -1 selects."""
    return [*(row[row >= 0] for row in histories.ids.cpu()), None]


def _pad_rows(rows: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    padding_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return pad_sequence(rows, batch_first=True).to(device), padding_mask.to(device)


def _encode_utterances(encoder: SpeakerEncoder, texts: list[Tensor], micro_batch_size: int) -> Tensor:
    order = torch.tensor([len(text) for text in texts]).argsort()
    parts = []
    for group in order.split(micro_batch_size):
        input_ids, padding_mask = _pad_rows([texts[i] for i in group.tolist()], encoder.utterances.network.device)
        hidden_states = encoder.utterances.network(input_ids=input_ids, attention_mask=padding_mask).last_hidden_state
        parts.append((hidden_states * padding_mask[..., None]).sum(1) / padding_mask.sum(1, keepdim=True))
    return torch.cat(parts)[order.argsort()]


def _encode_profiles(encoder: SpeakerEncoder, histories: list[History], micro_batch_size: int) -> Tensor:
    texts = [text for history in histories for text in history if text is not None]
    vectors = _encode_utterances(encoder, texts, micro_batch_size)
    has_text = [[text is not None for text in history] for history in histories]
    padding_mask = torch.tensor(has_text, device=vectors.device)
    padded = vectors.new_zeros(*padding_mask.shape, vectors.shape[1]).index_put((padding_mask,), vectors)
    return encoder.history(padded, padding_mask)


class PerPairPeer:
    """Stage 1: encodes each side of each pair separately, with a copy of `module` on `device`."""

    def __init__(self, module: ProfilePretrainer, device: str) -> None:
        self.encoder = deepcopy(module.encoder).to(device)
        self.losses = deepcopy(module.losses).to(device)
        self.optimizer = torch.optim.AdamW(self.encoder.parameters(), 0.0, fused=True)
        self.device = device

    def load_batch(self, batch: ContrastiveBatch) -> None:
        """Unpack `batch` for `run_step`."""
        texts = _unpad_texts(batch.histories)
        singles = [texts[i] for i in batch.histories.singles.tolist()]
        histories = [[texts[i] for i in row] for row in batch.histories.index.tolist()]
        self.tasks = {}
        for task, pairs in batch.pairs.items():
            items = singles if task == "response" else histories
            sides = [[items[index] for index in side] for side in pairs.sides.tolist()]
            self.tasks[task] = sides, pairs.labels

    def run_step(self, micro_batch_size: int) -> float:
        """Take one optimizer step, encoding `micro_batch_size` texts at a time, and return the loss."""
        total_loss = 0.0
        for task, (sides, labels) in self.tasks.items():
            encode = _encode_utterances if task == "response" else _encode_profiles
            with create_autocast(self.device):
                vectors = [encode(self.encoder, side, micro_batch_size) for side in sides]
                loss = self.losses[task](*vectors, labels).mean()
            loss.backward()
            total_loss += loss.item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total_loss


class PerExamplePeer:
    """Stage 2: batches of examples of similar length, each with its own history.

    Args:
        module: The module whose model is copied.
        batches: The batches of one epoch, with one reply per row.
        device: Where to run the model.
    """

    def __init__(self, module: ResponseGenerator, batches: list[Batch], device: str) -> None:
        self.model = deepcopy(module.model).to(device)
        self.device = device
        self.examples = []
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.0, fused=True)
        for batch in (batch.to("cpu") for batch in batches):
            histories = batch.speaker.histories
            texts = _unpad_texts(histories)
            for row, text_indices in enumerate(histories.index.tolist()):
                prompt = batch.inputs.input_ids[row, : batch.inputs.lengths[row]]
                reply = batch.labels.targets[batch.labels.reply_indices == row]
                self.examples.append((prompt, reply, [texts[index] for index in text_indices]))
        self.examples.sort(key=lambda example: len(example[0]) + len(example[1]))

    def run_epoch(self, batch_size: int, micro_batch_size: int) -> float:
        """Train on `batch_size` examples a step, encoding `micro_batch_size` texts at a time. Return the token loss."""
        network = self.model.network
        speaker = self.model.speaker
        total_loss = 0.0
        for start in range(0, len(self.examples), batch_size):
            prompts, replies, histories = map(list, zip(*self.examples[start : start + batch_size], strict=True))
            input_ids, padding_mask = _pad_rows(prompts, network.device)
            labels = pad_sequence(replies, batch_first=True, padding_value=-100).to(network.device)
            with create_autocast(self.device):
                profiles = functional.normalize(_encode_profiles(speaker.encoder, histories, micro_batch_size))
                soft_tokens = speaker.project(profiles) * speaker.spread + speaker.mean
                inputs_embeds = torch.cat([soft_tokens[:, None], network.get_input_embeddings()(input_ids[:, 1:])], 1)
                loss = network(
                    inputs_embeds=inputs_embeds, attention_mask=padding_mask, labels=labels, use_cache=False
                ).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            total_loss += loss.item() * sum(map(len, replies))
        return total_loss / sum(len(reply) for _, reply, _ in self.examples)
