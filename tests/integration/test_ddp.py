"""Two real processes on gloo, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from ports import find_free_port
from ranks import run_on_two_ranks
from runs import FLAGS, read_logged_metrics, read_record, read_run_predictions, run_inrole

from inrole.cli import main

TWO_RANKS = ["--config", "ddp", "--trainer.devices", "2"]
ONE_STEP = ["--trainer.max_steps", "1", "--trainer.gradient_clip_val", "0", "--model.dropout", "0"]
NOTEBOOK_SCRIPT = """
import tiny, torch, inrole
from inrole.datamodules import PersonaDataModule
from inrole.lightning_modules import ResponseGenerator

torch.set_num_threads(1)
weights = []
for settings in ({{"devices": 2, "strategy": "ddp_notebook"}}, {{"accumulate_grad_batches": 2}}):
    module = ResponseGenerator({backbone!r}, "shuffled", lr=1e-2)
    trainer = inrole.Trainer(accelerator="cpu", max_epochs=2, **settings)
    trainer.fit(module, PersonaDataModule(tiny.generate_dialogues(20), batch_tokens=128))
    weights.append(inrole.Chatbot(module.model).log_prob("yes", ["what ?"]))
    assert inrole.Chatbot.load(trainer.checkpoint_callback.best_model_path).log_prob("yes", ["what ?"]) < 0
assert abs(weights[0] - weights[1]) < 1e-3, weights
"""
TIME_LIMIT_SCRIPT = """
import json, os, signal, sys, tiny, torch
from lightning import Callback
from lightning.pytorch.callbacks import Timer
from inrole.datamodules import PersonaDataModule
from inrole.lightning_modules import ResponseGenerator

torch.set_num_threads(1)
rates = []
Timer.time_elapsed = lambda *_: len(rates) * (1.0 + trainer.global_rank)  # the ranks' clocks disagree


class RecordRates(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        rates.append(optimizer.param_groups[0]["lr"])
        with open(f"rates-{trainer.global_rank}.json", "w") as file:
            json.dump(rates, file)
        if len(rates) == 5 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


options = {"max_time": {"seconds": 10}, "enable_checkpointing": True, "limit_val_batches": 0}
trainer = tiny.create_trainer(devices=2, strategy="ddp", callbacks=[RecordRates()], **options)
data = PersonaDataModule(tiny.generate_dialogues(40), batch_tokens=1)
trainer.fit(ResponseGenerator(sys.argv[1], lr=1e-3, warmup=0), data)
"""


def read_first_gradients(version):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    [path] = (path for path in Path(f"runs/version_{version}/checkpoints").iterdir() if path.name != "best.ckpt")
    return {key: state["exp_avg"] for key, state in torch.load(path)["optimizer_states"][0]["state"].items()}


def assert_same_step(one, two):
    tiny.assert_same_gradients(read_first_gradients(two), read_first_gradients(one), 1e-5)
    scores = [
        {name: value for name, value in read_logged_metrics(run).items() if name.startswith("val/")}
        for run in (one, two)
    ]
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)


@pytest.fixture
def orig(backbone):
    data = [
        "--data.source",
        tiny.write_jsonl(Path("data.jsonl"), tiny.generate_dialogues(14)),
        "--data.batch_replies",
        "3",
    ]
    return ["--config", "orig-gpt2", "--model.backbone", backbone(), *data, "--decoding.max_new_tokens", "3", *FLAGS]


@pytest.fixture
def log():
    return ["--data.source", tiny.write_messages(Path("log.jsonl"), tiny.generate_messages(chats=24, people=8)), *FLAGS]


def test_orig_on_two_nodes_with_accumulation(orig):
    main(["fit", *orig, *ONE_STEP, "--trainer.accumulate_grad_batches", "4"])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "inrole", "fit", *orig, *ONE_STEP, "--trainer.accumulate_grad_batches", "2"]
    command += ["--config", "ddp", "--trainer.num_nodes", "2"]
    nodes = [subprocess.Popen(command, env=os.environ | shared | {"NODE_RANK": rank}) for rank in "01"]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert_same_step(0, 1)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["version_0", "version_1"]


def test_fewer_examples_than_ranks(orig):
    tiny.write_jsonl(Path("one.jsonl"), tiny.generate_dialogues(1, turns=(2, 2), sentences=(3, 3)))
    tiny.write_jsonl(Path("other.jsonl"), tiny.generate_dialogues(1, seed=9, turns=(2, 2)))
    fit = ["fit", *orig, *ONE_STEP, "--data.source", "one.jsonl", "--data.val_source", "other.jsonl"]
    main(fit)
    run_inrole(*fit, *TWO_RANKS)  # Lightning launches the second rank
    assert_same_step(0, 1)


def test_losses_over_replies_with_accumulation_and_an_idle_rank(backbone):
    dialogues = tiny.generate_dialogues(3, turns=(4, 8))
    dialogues[0].candidates = [["no no"], ["a cat"]]
    Path("data.jsonl").write_text("".join(json.dumps(tiny.to_record(d)) + "\n" for d in dialogues))
    tiny.write_jsonl(Path("other.jsonl"), tiny.generate_dialogues(2, seed=9))
    fit = ["fit", "--config", "persona", "--model.backbone", backbone(), "--decoding.max_new_tokens", "3", *FLAGS]
    fit += ["--data.source", "data.jsonl", "--data.val_source", "other.jsonl", "--data.test_fraction", "0"]
    fit += ["--data.batch_tokens", "1", *ONE_STEP, "--model.losses.ranking.same_speaker", "1"]
    fit += ["--model.losses.dpo", "DPO", "--model.losses.unlikelihood", "Unlikelihood"]
    main([*fit, "--trainer.accumulate_grad_batches", "4"])
    run_on_two_ranks(*fit, *TWO_RANKS, "--trainer.accumulate_grad_batches", "2")
    assert_same_step(0, 1)


def test_every_example_is_scored_and_audited_once(orig):
    data = tiny.generate_dialogues(5, seed=5, turns=(2, 2), sentences=(2, 3))
    data[0].candidates = [["no no", data[0].turns[1]]]
    Path("five.jsonl").write_text("".join(json.dumps(tiny.to_record(d)) + "\n" for d in data))
    test = ["test", *orig, "--config", "audit", "--data.test_source", "five.jsonl", "--data.batch_replies", "1"]
    main(test)
    run_on_two_ranks(*test, *TWO_RANKS)
    assert read_run_predictions(1) == read_run_predictions(0) and len(read_run_predictions(0)) == 5
    assert (
        read_logged_metrics(1) == pytest.approx(read_logged_metrics(0), rel=1e-4)
        and read_logged_metrics(0)["audit/changed"] > 0
    )
    assert read_record(1, "audit")["scores"] == read_record(0, "audit")["scores"]
    assert read_record(1, "results")["floors"] == read_record(0, "results")["floors"]
    names = [sorted(path.name for path in Path(f"runs/version_{run}").rglob("*")) for run in (0, 1)]
    assert names[0] == names[1]


@pytest.mark.parametrize("users", [2, 6])  # with 2, one circle takes all users, and leaves a rank without a pair
def test_ddp_pretraining_matches_one_process(log, bert, users):
    losses = "{response: InfoNCE, sequence: InfoNCE, user: InfoNCE, sample: InfoNCE}"
    fit = ["fit", "--config", "history-pretrain", *log, *ONE_STEP, "--model.losses", losses]
    fit += ["--model.encoder", f"{{backbone: {bert}, max_tokens: 16, history: 4}}"]
    fit += ["--model.losses.user.init_args.learn_temperature", "true"]
    main([*fit, "--data.batch_users", str(2 * users), "--data.epoch_batches", "1"])
    run_on_two_ranks(*fit, "--data.batch_users", str(users), "--data.epoch_batches", "2", *TWO_RANKS)
    assert_same_step(0, 1)


def test_ddp_stage_2_and_its_test_match_one_process(log, bert, backbone):
    flags = ["--config", "history", *log, "--model.backbone", backbone(), "--model.train_encoder", "true"]
    flags += ["--model.encoder", f"{{backbone: {bert}, max_tokens: 16}}", "--decoding.max_new_tokens", "2"]
    flags += ["--data.batch_replies", "8"]
    main(["fit", *flags, *ONE_STEP, "--trainer.accumulate_grad_batches", "6"])
    run_on_two_ranks("fit", *flags, *ONE_STEP, "--trainer.accumulate_grad_batches", "3", *TWO_RANKS)
    assert_same_step(0, 1)
    [checkpoint] = Path("runs/version_0/checkpoints").glob("epoch*")
    test = ["test", *flags, "--config", "history-length", "--data.batch_replies", "1", "--ckpt_path", str(checkpoint)]
    main(test)
    run_on_two_ranks(*test, *TWO_RANKS)
    assert read_run_predictions(3) == read_run_predictions(2) and read_logged_metrics(3) == pytest.approx(
        read_logged_metrics(2), rel=1e-4
    )
    for two, one in zip(*(read_record(run, "history-length")["scores"] for run in (3, 2)), strict=True):
        assert two == pytest.approx(one, rel=1e-4)


def test_ddp_notebook_matches_gradient_accumulation(backbone):
    environment = os.environ | {"PYTHONPATH": str(Path(tiny.__file__).parent), "OMP_NUM_THREADS": "1"}
    script = [sys.executable, "-c", "import sys; sys.ps1 = '>>> '" + NOTEBOOK_SCRIPT.format(backbone=backbone())]
    result = subprocess.run(script, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


def test_ranks_agree_on_a_schedule_by_time_and_all_stop_on_one_sigterm(backbone):
    Path("train.py").write_text(TIME_LIMIT_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(tiny.__file__).parent), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "train.py", backbone()], env=environment, timeout=240)
    for rank in (0, 1):
        assert json.loads(Path(f"rates-{rank}.json").read_text()) == pytest.approx([1e-3, 9e-4, 8e-4, 7e-4, 6e-4])
    assert [path.name for path in Path("checkpoints").glob("*.ckpt")] == ["epoch=0-step=5.ckpt"]
