"""Replies whose speaker is represented by their earlier replies: MCP's second stage."""

import logging
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from lightning import Trainer

from inrole.datamodules.base import check_budget, check_choice, check_limits, check_split_limits
from inrole.datamodules.loading.cache import UNCACHED
from inrole.datamodules.loading.loader import BatchDataset, Loader, compute_on_rank_zero
from inrole.datamodules.loading.negatives import check_rejected
from inrole.datamodules.loading.sampler import DEFAULT_BATCH_TOKENS, TokenBudgetSampler, create_row_sampler
from inrole.datamodules.message_log import MessageDataModule
from inrole.datamodules.messages.history_dataset import HistoryFrom, HistoryRowBuilder, LazyBatchDataset
from inrole.datamodules.messages.segments import ReplyRuns, assign_run_ids
from inrole.datamodules.protocols import HistoryGeneratorModule
from inrole.datamodules.readers import Source
from inrole.models.inputs.histories import EncoderSettings
from inrole.models.inputs.layout import ROW_REPLIES, Row
from inrole.models.speaker.conditioner import SpeakerConditioner
from inrole.models.training_record import TrainingRecord
from inrole.utils.pii import redact_values
lazy from inrole.models import DialogueModel

DEFAULT_BUNDLE_REPLIES = 16
LAZY_LAYOUT_THRESHOLD = 200_000  # training replies, above which rows are built for each batch on demand

log = logging.getLogger(__name__)


class HistoryDataModule(MessageDataModule):
    """Batches replies with their context and their speaker's history, for `ResponseGenerator`.

    Args:
        source: Chat apps' exports, a table of messages, PChatbot, DHAP or Reddit files, a ConvoKit directory,
            `chitchat`, `hf://owner/name`, or a table or records in memory.
        personas: Written sentences about some of the authors, by name.
        overlap: The turns before a row's first reply, if the model does not limit its context.
        speaker_names: In a group, others' turns start with their name.
        history_from: Where histories come from. To evaluate, `other_conversations` hides the topic, and
            `other_user` gives each speaker someone else's.
        max_history: Truncate histories to this many replies, which may be 0.
        history_queries: Batches also carry the query of each reply in a history.
        max_replies: Use about this many replies of a split, as in `{train: 20000, valid: 1000}`. The sample is the
            same for every seed.
        batch_tokens: The maximum tokens in one process's batch, padding included. A longer row is its own batch.
            Evaluation takes four times this and `batch_replies`, or on a GPU as much as fills it.
        batch_replies: The maximum replies in one process's batch.
        neighbours: This many consecutive replies of a speaker stay in one batch, where their histories share texts. By
            default 16 if a network encodes those texts, and otherwise none.
        **kwargs: The other arguments of `MessageDataModule`.
    """

    def __init__(
        self,
        source: Source | None = None,
        personas: dict[str, list[str]] | None = None,
        overlap: int = 3,
        speaker_names: bool = True,
        history_from: HistoryFrom = "own",
        max_history: int | None = None,
        history_queries: bool = False,
        max_replies: dict[str, int] | None = None,
        batch_tokens: int | None = DEFAULT_BATCH_TOKENS,
        batch_replies: int | None = None,
        neighbours: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_budget(batch_tokens, batch_replies)
        check_choice("history_from", history_from, HistoryFrom)
        check_limits(overlap=overlap, neighbours=neighbours)
        check_split_limits("max_replies", max_replies or {})
        if max_history is not None and max_history < 0:
            raise ValueError(f"max_history must be at least 0, not {max_history}.")
        super().__init__(source, **kwargs)
        personas = personas or {}
        if self.mask_private:
            personas = {name: redact_values(sentences) for name, sentences in personas.items()}
        user_ids = self.get_user_ids(list(personas), "personas")
        self.personas = dict(zip(user_ids, personas.values(), strict=True))
        self.overlap_turns = overlap
        self.speaker_names = speaker_names
        self.max_replies = max_replies or {}
        self.history_from = history_from
        self.max_history = max_history
        self.history_queries = history_queries
        self.batch_tokens = batch_tokens
        self.batch_replies = batch_replies
        self.neighbours = neighbours
        if self.counts["train"] and self._has_validation():
            self.get_reply_indices("valid")  # raises if the split is empty

    def loader(
        self,
        split: str,
        model: DialogueModel,
        second_order: bool = False,
        trainer: Trainer | None = None,
        alternatives: Mapping[str, int] | None = None,
    ) -> Loader:
        """Create the loader of a split.

        Args:
            split: "train", "valid", "test" or "predict". "valid" and "test" exclude the replies that the model was
                trained on. "predict" is all of "test".
            model: Provides the layout, the tokenizer and the history settings.
            second_order: Training batches also hold their rows with another permutation of the persona sentences.
            trainer: Provides the rank and the epoch. Without one, each pass is a new epoch.
            alternatives: How many alternatives of each kind a training reply gets, as in `ReplyLoss`.
        """
        record = None if split in ("train", "predict") else model.training_record
        if split == "predict":
            split = "test"
        builder = self._create_row_builder(split, model)
        if builder.training and alternatives:
            check_rejected(alternatives, has_candidates=False, source_name="a message log")
            builder.alternatives = alternatives
        runs = self._get_reply_runs(split, model.layout.row_replies, record)
        reply_count = len(runs.replies)
        if reply_count < self.counts[split]:
            log.info("Using %s of the %s %s replies.", f"{reply_count:,}", f"{self.counts[split]:,}", split)
        bundle_replies = self._get_bundle_replies(builder)
        if builder.training and reply_count > LAZY_LAYOUT_THRESHOLD and self.history_from != "other_user":
            return self._create_lazy_loader(builder, runs, bundle_replies, second_order, trainer)

        truncation_counts: Counter[str] = Counter()
        dataset = builder.build_dataset(list(runs), truncation_counts, trainer)
        dataset.second_order = second_order
        if bundle_replies > 1:
            dataset.bundles = self._bundle_rows(dataset.rows, dataset.users, bundle_replies)
        sampler = create_row_sampler(
            model.layout,
            split,
            dataset.rows,
            truncation_counts,
            self.batch_tokens,
            self.batch_replies,
            self.seed,
            dataset.bundles,
            self._get_device_scale(split, trainer),
        )
        return Loader(dataset, sampler, trainer, builder.training, self.num_workers, self)

    def create_wrong_speaker_dataset(self, model: DialogueModel) -> BatchDataset | None:
        """The test rows for `model`, each with another speaker's history and written persona.

        None if the model reads neither, or if the split has one speaker.
        """
        runs = self._get_reply_runs("test", model.layout.row_replies, model.training_record)
        if not (model.uses_past or self.personas) or len(np.unique(self.turns.author[runs.replies])) < 2:
            return None
        builder = replace(self._create_row_builder("test", model), wrong_speaker=True)
        return builder.build_dataset(list(runs))

    def create_truncated_history_dataset(self, model: DialogueModel, length: int) -> BatchDataset:
        """The test rows for `model`, as with `max_history=length`."""
        builder = replace(self._create_row_builder("test", model), max_history=length)
        runs = self._get_reply_runs("test", model.layout.row_replies, model.training_record)
        return builder.build_dataset(list(runs))

    @property
    def input_settings(self) -> dict[str, Any]:
        """The settings that change the model's input for an example."""
        return {
            "overlap": self.overlap_turns,
            "speaker_names": self.speaker_names,
            "history_from": self.history_from,
            "max_history": self.max_history,
        }

    def _get_bundle_replies(self, builder: HistoryRowBuilder) -> int:
        """The maximum number of a speaker's consecutive replies that stay in one batch."""
        has_text_encoder = builder.history_layout is not None and builder.history_layout.tokenizer is not None
        reply_count = self.neighbours or (DEFAULT_BUNDLE_REPLIES if has_text_encoder else 1)
        return min(reply_count, self.batch_replies or reply_count)

    def _create_row_builder(self, split: str, model: DialogueModel) -> HistoryRowBuilder:
        speaker = model.speaker
        history_layout = model.history_layout
        history_length = EncoderSettings.history
        if history_layout:
            history_length = history_layout.history
        elif speaker and speaker.encoder:
            history_length = speaker.encoder.layout.history
        if speaker and not speaker.retrieves_by_network:
            # Lexical retrieval needs no weights, and a worker cannot use weights that are on a GPU.
            speaker = SpeakerConditioner(None, 0, speaker.retrieve, torch.empty(0))
        return HistoryRowBuilder(
            timeline=self.get_timeline(split),
            layout=model.layout,
            tokenizer=model.tokenizer,
            speaker=speaker,
            history_layout=history_layout,
            history_length=history_length,
            pool_size=model.pool_size,
            training=split == "train",
            personas=self.personas,
            context_turns=model.layout.context_turns or self.overlap_turns,
            speaker_names=self.speaker_names,
            history_from=self.history_from,
            max_history=self.max_history,
            with_queries=self.history_queries or bool(history_layout and history_layout.queries),
            with_names=model.uses_speaker_ids,
            batch_tokens=self.batch_tokens,
            batch_replies=self.batch_replies,
        )

    def _select_replies(self, split: str) -> np.ndarray:
        """The replies of `split`. With `max_replies`, a sample of whole runs that is the same for every model."""
        replies = self.get_reply_indices(split)
        limit = self.max_replies.get(split)
        if not limit or limit >= len(replies):
            return replies
        run_ids = assign_run_ids(self.turns, replies, ROW_REPLIES)
        run_order = np.random.default_rng(0).permutation(run_ids.max() + 1)
        run_count = np.searchsorted(np.cumsum(np.bincount(run_ids)[run_order]), limit) + 1
        return np.asarray(replies[np.isin(run_ids, run_order[:run_count])])

    def _get_reply_runs(self, split: str, max_run_length: int, record: TrainingRecord | None = None) -> ReplyRuns:
        if record:
            replies = self._select_replies(split)
            held_out_replies = self._exclude_trained(split, replies, record)
            if len(held_out_replies) < len(replies):
                return ReplyRuns(self.turns, lambda: held_out_replies, max_run_length, self.overlap_turns, UNCACHED)
        entry = self._cache.get_entry("runs", split, self.max_replies.get(split), max_run_length, self.overlap_turns)
        return ReplyRuns(self.turns, lambda: self._select_replies(split), max_run_length, self.overlap_turns, entry)

    def _create_lazy_loader(
        self,
        builder: HistoryRowBuilder,
        runs: ReplyRuns,
        bundle_replies: int,
        second_order: bool,
        trainer: Trainer | None,
    ) -> Loader:
        lengths = compute_on_rank_zero(trainer, lambda: builder.estimate_lengths(runs))
        bundle_offsets = self._bundle_runs(runs, lengths, bundle_replies // builder.layout.row_replies)
        sampler = TokenBudgetSampler(
            lengths=np.maximum.reduceat(lengths, bundle_offsets[:-1]),
            reply_counts=np.diff(runs.offsets[bundle_offsets]),
            max_tokens=self.batch_tokens,
            max_replies=self.batch_replies,
            seed=self.seed,
            row_counts=np.diff(bundle_offsets),
        )
        dataset = LazyBatchDataset(builder, runs, bundle_offsets, second_order)
        num_workers = 0 if builder.speaker and builder.speaker.retrieves_by_network else self.num_workers
        return Loader(dataset, sampler, trainer, training=True, num_workers=num_workers, data=self)

    def _bundle_runs(self, runs: ReplyRuns, lengths: np.ndarray, max_runs: int) -> np.ndarray:
        """The offsets of bundles of up to `max_runs` consecutive runs of one user. A long run is its own bundle."""
        if max_runs <= 1:
            return np.arange(len(runs) + 1)
        run_starts = runs.offsets[:-1]
        first_replies = runs.replies[run_starts]
        users = self.turns.author[first_replies]
        index_within_user = np.arange(len(runs)) - np.searchsorted(users, users)
        is_too_long = lengths.astype(np.int64) * max_runs > (self.batch_tokens or np.inf)
        starts_bundle = (index_within_user % max_runs == 0) | is_too_long | np.roll(is_too_long, 1)
        return np.flatnonzero(np.r_[starts_bundle, True])

    def _bundle_rows(self, rows: list[Row], users: list[int], max_replies: int) -> list[list[int]]:
        """Group the indices of each user's consecutive rows, within `max_replies` and `batch_tokens`."""
        max_tokens = self.batch_tokens or np.inf
        bundles: list[list[int]] = []
        for _, row_indices in groupby(range(len(rows)), lambda index: users[rows[index].dialogue]):
            reply_count = max_replies  # so that the user's first row starts a bundle
            max_length = 0
            for index in row_indices:
                row = rows[index]
                reply_count += len(row.replies)
                max_length = max(max_length, row.size)
                if reply_count > max_replies or max_length * (len(bundles[-1]) + 1) > max_tokens:
                    bundles.append([])
                    reply_count = len(row.replies)
                    max_length = row.size
                bundles[-1].append(index)
        return bundles

    def _create_module_loader(self, split: str, module: HistoryGeneratorModule) -> Loader:
        self._require_protocol(module, HistoryGeneratorModule, "ResponseGenerator")
        current = self.split_signature
        pretraining = module.pretraining_split
        if pretraining and pretraining["messages"] == current["messages"] and pretraining["split"] != current["split"]:
            settings = ", ".join(f"{name}={value}" for name, value in pretraining["settings"].items())
            raise ValueError(
                "init_from was pre-trained on these messages under another split, so it may have seen replies that "
                f"are held out here. Use its settings: {settings}."
            )
        return self.loader(split, module.model, module.needs_second_order, self.trainer, module.alternative_counts)

    def _has_validation(self) -> bool:
        return bool(self._split_settings["val_fraction"])

    def _get_epoch_settings(self) -> dict[str, Any]:
        batch_settings = [self.batch_tokens, self.batch_replies]
        if self.neighbours:
            batch_settings.append(self.neighbours)
        row_settings = [
            self.overlap_turns,
            self.speaker_names,
            self.history_from,
            self.max_history,
            self.max_replies.get("train"),
            zlib.crc32(repr(self.personas).encode()),
        ]
        return super()._get_epoch_settings() | {"batch size": batch_settings, "choice of rows": row_settings}
