"""The pairs of MCP's first stage, from a log of messages."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from lightning import Trainer
from torch.utils.data import Dataset

from inrole.datamodules.base import check_choice, check_limits
from inrole.datamodules.loading.loader import Loader
from inrole.datamodules.loading.sampler import BatchSpec, TokenBudgetSampler
from inrole.datamodules.message_log import MessageDataModule
from inrole.datamodules.messages.timeline import SPLITS, Timeline
from inrole.datamodules.messages.turns import Turns
from inrole.datamodules.pairs.augment import AUGMENTATIONS, Augmentation
from inrole.datamodules.pairs.mining import PairMiner, StepSampler
from inrole.datamodules.pairs.relations import Relations
from inrole.datamodules.protocols import PretrainerModule
from inrole.datamodules.readers import Source
from inrole.models.inputs.histories import ContrastiveBatch, HistoryLayout
from inrole.models.training_record import TrainingRecord

Vectors = Literal["profiles", "utterances"]

MAX_MATCHED_USERS = 1000
PROBE_REPLIES = 10  # held-out replies from which a user is to be identified
MAX_SEARCHED_USERS = 10_000  # searched for two who have `shared_partners` partners in common

log = logging.getLogger(__name__)


@dataclass
class EmbeddingDataset(Dataset[ContrastiveBatch]):
    """Batches to embed. `items` is an array of turn indices, or a list of tuples `(user, *histories)`."""

    turns: Turns
    layout: HistoryLayout
    items: Sequence[Any] | np.ndarray

    def __getitem__(self, spec: BatchSpec) -> ContrastiveBatch:
        items = [self.items[index] for index in spec.rows]
        if isinstance(self.items, np.ndarray):
            return self._collate_utterances(items)
        return self._collate_histories(items)

    def _collate_utterances(self, turn_indices: list[int]) -> ContrastiveBatch:
        turns = self.turns
        texts = turns.get_texts(np.array(turn_indices, np.int64))
        rows = [
            {
                "author": turns.get_author_id(turns.author[turn]),
                "conversation": turns.get_conversation_id(turn),
                "turn": int(turn),
                "text": text,
            }
            for turn, text in zip(turn_indices, texts, strict=True)
        ]
        return ContrastiveBatch(self.layout([], texts), rows=rows)

    def _collate_histories(self, items: list[Any]) -> ContrastiveBatch:
        texts = [self.turns.get_texts(history) for _, *histories in items for history in histories]
        rows = [{"author": self.turns.get_author_id(user)} for user, *_ in items]
        return ContrastiveBatch(self.layout(texts), rows=rows)


class ContrastiveDataModule(MessageDataModule):
    """Mines the pairs that `ProfilePretrainer` has losses for, from training replies alone.

    Args:
        source: Chat apps' exports, a table of messages, PChatbot, DHAP or Reddit files, a ConvoKit directory,
            `chitchat`, `hf://owner/name`, or a table or records in memory.
        batch_users: The users in one process's batch. Each brings one history, or two for the task `sample`.
        pairs_per_user: How many pairs of each task a user gives, where they have that many.
        augmentations: The views that the task `sequence` draws from. By default all four.
        response_quantile: t̃ is this quantile of the gaps between a user's consecutive replies.
        burst_quantile: The same for t̂.
        shared_partners: The paper's ŝ: two users are a pair if they have answered this many of the same people.
        epoch_batches: The batches of an epoch, over all processes. By default, enough to hold each reply once.
        predict: Whether `predict` gives each user's profile, or each reply's vector.
        **kwargs: The other arguments of `MessageDataModule`.
    """

    def __init__(
        self,
        source: Source | None = None,
        batch_users: int = 64,
        pairs_per_user: int = 2,
        augmentations: list[Augmentation] | None = None,
        response_quantile: float = 0.25,
        burst_quantile: float = 0.05,
        shared_partners: int = 1,
        epoch_batches: int | None = None,
        predict: Vectors = "profiles",
        **kwargs: Any,
    ) -> None:
        check_limits(pairs_per_user=pairs_per_user, shared_partners=shared_partners, epoch_batches=epoch_batches)
        if batch_users < 2:
            raise ValueError(f"batch_users must be at least 2, not {batch_users}.")
        for name, quantile in (("response_quantile", response_quantile), ("burst_quantile", burst_quantile)):
            if not 0 <= quantile <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {quantile}.")
        check_choice("predict", predict, Vectors)
        for name in augmentations or ():
            check_choice("an item of augmentations", name, Augmentation)
        super().__init__(source, **kwargs)
        self.batch_users = batch_users
        self.pairs_per_user = pairs_per_user
        self.shared_partners = shared_partners
        self.augmentations: list[str] = list(augmentations or AUGMENTATIONS)
        self.predict = predict
        self.epoch_batches = epoch_batches
        self._train_timeline = self.get_timeline("train")
        entry = self._cache.get_entry("relations", (response_quantile, burst_quantile))
        self.relations = Relations(self._train_timeline, response_quantile, burst_quantile, entry)

    def loader(
        self,
        split: str,
        layout: HistoryLayout,
        tasks: Sequence[str] = (),
        trainer: Trainer | None = None,
        record: TrainingRecord | None = None,
    ) -> Loader:
        """Create the loader of a split.

        Args:
            split: "train" gives pairs. "valid" and "test" give a probe and a gallery history of each user.
            layout: The encoder's input layout.
            tasks: The tasks to draw training pairs for.
            trainer: Provides the rank and the epoch. Without one, each pass is a new epoch.
            record: The replies that the encoder was trained on, which probes exclude.
        """
        if split != "train":
            items = self._build_matching_items(split, layout.history, record)
            if not items:
                raise ValueError(f"Nobody in {self.name} has replies in both the train and the {split} split.")
            return self._create_embedding_loader(items, self.batch_users, layout, trainer)
        # A swap changes nothing for an encoder with mean pooling.
        augmentations = [name for name in self.augmentations if name != "swap" or layout.reads_order]
        miner = PairMiner(
            timeline=self._train_timeline,
            relations=self.relations,
            layout=layout,
            tasks=self._select_possible_tasks(tasks, augmentations, layout.history),
            augmentations=augmentations,
            batch_users=self.batch_users,
            pairs_per_user=self.pairs_per_user,
            shared_partners=self.shared_partners,
        )
        if len(miner.users) < 2:
            raise ValueError(f"Pre-training needs at least 2 speakers, and {self.name} has enough replies of only one.")
        batch_count = self.epoch_batches or math.ceil(self.counts["train"] / (self.batch_users * layout.history))
        sampler = StepSampler(batch_count, self.seed)
        return Loader(miner, sampler, trainer, training=True, num_workers=self.num_workers, data=self)

    def sample_speakers(self, user_count: int, reply_count: int) -> list[list[str]]:
        """The last `reply_count` training replies of a fixed sample of `user_count` users.

        Users who have that many replies come first.
        """
        counts = np.diff(self._train_timeline.offsets).clip(max=reply_count)
        tie_breakers = np.random.default_rng(0).random(len(counts))
        users = np.lexsort((tie_breakers, -counts))[:user_count].tolist()
        return [
            self.turns.get_texts(self._train_timeline.get_replies(user)[-reply_count:])
            for user in users
            if counts[user]
        ]

    def _select_possible_tasks(self, tasks: Sequence[str], augmentations: list[str], history_length: int) -> list[str]:
        """Those of `tasks` for which the data has pairs. The others are logged."""
        causes = self._find_impossible_tasks(tasks, augmentations, history_length)
        reasons = [f"the task {task!r} has no pairs, since {causes[task]}" for task in tasks if task in causes]
        if len(reasons) == len(tasks):
            raise ValueError(f"There is nothing to train on in {self.name}: {'; '.join(reasons)}.")
        for reason in reasons:
            log.warning("Left out: %s.", reason)
        if "response" in tasks or "sequence" in tasks:
            log.info("t̃ = %g and t̂ = %g seconds.", self.relations.response_gap, self.relations.burst_gap)
        return [task for task in tasks if task not in causes]

    def _find_impossible_tasks(
        self, tasks: Sequence[str], augmentations: list[str], history_length: int
    ) -> dict[str, str]:
        """The tasks that have no pairs, each with the cause."""
        has_repeat_user = np.diff(self._train_timeline.offsets).max(initial=0) > 1
        usable_augmentations = set(augmentations)
        if not self.relations.changes_partner:
            usable_augmentations -= {"partner", "swap"}
        causes = {}
        if not len(self.relations.close):
            causes["response"] = "nobody answers one partner twice within t̃"
        if not (has_repeat_user and usable_augmentations and history_length > 1):
            causes["sequence"] = "no history can be augmented"
        if "user" in tasks and not self._has_user_pair():
            causes["user"] = f"no two users have shared_partners={self.shared_partners} partners in common"
        if not has_repeat_user:
            causes["sample"] = "nobody has two replies"
        return causes

    def _has_user_pair(self) -> bool:
        """Whether a random search finds two users who have `shared_partners` partners in common."""
        rng = np.random.default_rng(0)
        partner_counts = np.diff(self.relations.partners.offsets)
        candidates = rng.permutation(np.flatnonzero(partner_counts >= self.shared_partners))
        for user in candidates[:MAX_SEARCHED_USERS].tolist():
            _, others = self.relations.draw_user_group(user, 1, self.shared_partners, rng)
            if others:
                return True
        return False

    def _build_matching_items(
        self, split: str, history_length: int, record: TrainingRecord | None = None
    ) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """`(user, probe, gallery)`: the last held-out and training replies, of different conversations if possible."""
        is_held_out = self.split == SPLITS.index(split)
        if record and self.counts[split]:
            held_out_replies = self._exclude_trained(split, self.get_reply_indices(split), record)
            is_held_out = np.bincount(held_out_replies, minlength=len(is_held_out)) > 0
        held_out_timeline = Timeline(self.turns, is_held_out)
        conversation = self.turns.conversation
        reply_counts = np.minimum(np.diff(held_out_timeline.offsets), np.diff(self._train_timeline.offsets))
        user_count = min(MAX_MATCHED_USERS, np.count_nonzero(reply_counts))
        items = []
        for user in np.argsort(-reply_counts, kind="stable")[:user_count].tolist():
            probe = held_out_timeline.get_replies(user)[-PROBE_REPLIES:]
            gallery = self._train_timeline.get_replies(user)
            in_other_conversation = ~np.isin(conversation[gallery], conversation[probe])
            if in_other_conversation.any():
                gallery = gallery[in_other_conversation]
            items.append((user, probe, gallery[-history_length:]))
        return items

    def _create_embedding_loader(
        self, items: Any, batch_size: int, layout: HistoryLayout, trainer: Trainer | None
    ) -> Loader:
        ones = [1] * len(items)
        sampler = TokenBudgetSampler(lengths=ones, reply_counts=ones, max_tokens=None, max_replies=batch_size, seed=0)
        dataset = EmbeddingDataset(self.turns, layout, items)
        return Loader(dataset, sampler, trainer, training=False, num_workers=self.num_workers)

    def _create_module_loader(self, split: str, module: PretrainerModule) -> Loader:
        self._require_protocol(module, PretrainerModule, "ProfilePretrainer")
        layout = module.encoder.layout
        if split != "predict":
            return self.loader(split, layout, list(module.losses), self.trainer, module.encoder.training_record)
        if self.predict == "utterances":
            batch_size = self.batch_users * layout.history
            return self._create_embedding_loader(np.flatnonzero(self.turns.is_reply), batch_size, layout, self.trainer)
        timeline = self.get_timeline("test")  # has the replies of all splits
        users = np.flatnonzero(np.diff(timeline.offsets)).tolist()
        items = [(user, timeline.get_replies(user)[-layout.history :]) for user in users]
        return self._create_embedding_loader(items, self.batch_users, layout, self.trainer)

    def _has_validation(self) -> bool:
        has_training_replies = np.diff(self._train_timeline.offsets) > 0
        is_validation_reply = self.turns.is_reply & (self.split == SPLITS.index("valid"))
        return bool(has_training_replies[self.turns.author[is_validation_reply]].any())

    def _get_epoch_settings(self) -> dict[str, Any]:
        gaps = [float(self.relations.response_gap), float(self.relations.burst_gap)]
        return super()._get_epoch_settings() | {
            "batch size": [self.batch_users, self.pairs_per_user, self.epoch_batches],
            "choice of pairs": [self.augmentations, self.shared_partners, gaps],
        }
