"""FSDP2 on two real processes, against one."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from ranks import run_on_two_ranks
from runs import FLAGS, read_logged_metrics

from inrole import Chatbot
from inrole.cli import main

RECORD_SHARDS = """
import json
from lightning import Callback


class RecordShards(Callback):
    def on_train_end(self, trainer, module):
        state = trainer.optimizers[0].state
        tensors = [*state, *(values[name] for values in state.values() for name in ("exp_avg", "exp_avg_sq"))]
        fraction = sum(tensor.to_local().numel() for tensor in tensors) / sum(tensor.numel() for tensor in tensors)
        with open(f"fraction-{trainer.global_rank}.json", "w") as file:
            json.dump(fraction, file)
"""
SHARDED = ["--config", "fsdp", "--trainer.devices", "2", "--trainer.callbacks+=shards.RecordShards"]


def find_checkpoint(epoch, run):
    [path] = Path(run).glob(f"**/epoch={epoch}-*.ckpt")
    return path


def read_moments(path):
    return {key: state["exp_avg"] for key, state in torch.load(path)["optimizer_states"][0]["state"].items()}


@pytest.fixture(autouse=True)
def write_callback(monkeypatch):
    Path("shards.py").write_text(RECORD_SHARDS)
    monkeypatch.syspath_prepend(Path.cwd())


def assert_same_run(epoch, one, two):
    """AdamW's first moment sums the clipped gradients of all steps."""
    paths = [find_checkpoint(epoch, run) for run in (one, two)]
    tiny.assert_same_gradients(*map(read_moments, paths), 1e-4)
    expected, actual = (Chatbot.load(path).log_prob("yes", ["what ?"], history=[]) for path in paths)
    assert actual == pytest.approx(expected, rel=1e-4)


def test_orig_with_clipping_and_resuming(backbone):
    dialogues = tiny.generate_dialogues(9, turns=(2, 4), sentences=(1, 3))  # a rank is idle, or has one order
    fit = ["fit", "--config", "orig-gpt2", "--model.backbone", backbone(), "--model.dropout", "0", *FLAGS]
    fit += ["--data.source", tiny.write_jsonl(Path("data.jsonl"), dialogues), "--data.batch_tokens", "1"]
    fit += ["--decoding.max_new_tokens", "3", "--trainer.gradient_clip_val", "0.1", "--model.decay", "false"]
    fit += ["--model.warmup", "0", "--trainer.max_epochs", "2"]
    main([*fit, "--trainer.accumulate_grad_batches", "4"])
    sharded = [*fit, *SHARDED, "--trainer.accumulate_grad_batches", "2"]
    run_on_two_ranks(*sharded, "--trainer.max_epochs", "1")
    run_on_two_ranks(*sharded, "--ckpt_path", str(find_checkpoint(0, "runs/version_1")))
    assert_same_run(1, "runs/version_0", "runs/version_2")
    expected, actual = ({k: v for k, v in read_logged_metrics(run).items() if "val/" in k} for run in (0, 2))
    assert "val/bleu1" in actual and actual == pytest.approx(expected, rel=1e-4)
    assert all(json.loads(Path(f"fraction-{rank}.json").read_text()) < 0.52 for rank in (0, 1))


def test_stage_2_with_lora_and_a_ranking_head(backbone):
    fit = ["fit", "--config", "history", "--model.backbone", backbone("llama"), "--model.lora.rank", "2", *FLAGS]
    fit += [
        "--data.source",
        tiny.write_messages(Path("log.jsonl"), tiny.generate_messages()),
        "--model.encoder.habits",
        "64",
    ]
    fit += ["--model.gradient_checkpointing", "true", "--decoding.max_new_tokens", "2", "--data.batch_tokens", "512"]
    main([*fit, "--trainer.accumulate_grad_batches", "2"])
    run_on_two_ranks(*fit, *SHARDED)
    assert_same_run(0, "runs/version_0", "runs/version_1")
