import gzip
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import lightning
import pytest
import tiny
import torch
import transformers
from runs import FLAGS

from inrole import Chatbot
from inrole.callbacks import LatestCheckpoint
from inrole.cli import main
from inrole.datamodules import ContrastiveDataModule, HistoryDataModule, PersonaDataModule, history
from inrole.datamodules.readers import files
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.losses import ConsistencyKL, ReplyNLL, TokenLoss
from inrole.models.checkpoint import read_checkpoint

KILL_COUNT = 20


class RecordBatches(lightning.Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        shown = (
            [batch.histories.index]
            if hasattr(batch, "pairs")
            else [batch.inputs.input_ids, (batch.permuted_batch or batch).inputs.input_ids]
        )
        self.seen[trainer.current_epoch, batch_idx] = [
            getattr(batch, "training", batch).seed,
            *(tensor.tolist() for tensor in shown),
        ]


def build_run(stage, backbone, settings, workers):
    torch.manual_seed(0)
    if stage == "pretrain":
        data = ContrastiveDataModule("log.jsonl", batch_users=4, epoch_batches=7, num_workers=workers)
        return ProfilePretrainer(settings()), data
    losses = {"nll": ReplyNLL(), "kl": ConsistencyKL()}
    speaker = {"encoder": settings(backbone=None), "retrieve": 2} if stage == "on demand" else {}
    module = ResponseGenerator(backbone(), "shuffled", losses=losses, dropout=0.1, lr=1e-2, **speaker)
    if speaker:
        return module, HistoryDataModule("log.jsonl", max_replies={"train": 24}, batch_tokens=300, num_workers=workers)
    return module, PersonaDataModule(tiny.generate_dialogues(20), batch_tokens=128, num_workers=workers)


@pytest.mark.parametrize(("stage", "workers"), [("orig", 0), ("orig", 2), ("pretrain", 0), ("on demand", 2)])
def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(backbone, settings, monkeypatch, stage, workers):
    monkeypatch.setattr(history, "LAZY_LAYOUT_THRESHOLD", 0)
    tiny.write_messages(Path("log.jsonl"), tiny.generate_messages())
    rng, save = random.Random(f"{stage}{workers}"), torch.save

    def fit_module(directory, checkpoint=None):
        module, data = build_run(stage, backbone, settings, workers)
        callbacks = [record := RecordBatches(), LatestCheckpoint(0, directory)]
        trainer = tiny.create_trainer(
            max_epochs=3, accumulate_grad_batches=2, enable_checkpointing=True, callbacks=callbacks
        )
        trainer.fit(module, data, ckpt_path=checkpoint)
        return module.state_dict(), record.seen

    def run_until_killed(directory, delay, while_saving):
        def kill_process_group():
            os.killpg(0, signal.SIGKILL)

        def slow_save(checkpoint, file):
            if any(Path(directory).glob("*.ckpt")) and not while_saving and not signal.getitimer(signal.ITIMER_REAL)[0]:
                signal.setitimer(signal.ITIMER_REAL, delay)
            save(checkpoint, file)
            if while_saving and checkpoint["global_step"] >= while_saving:
                file.truncate(file.tell() // 2)
                kill_process_group()

        os.setsid()
        signal.signal(signal.SIGALRM, lambda *_: kill_process_group())
        torch.save = slow_save
        fit_module(directory)
        time.sleep(60)

    started = time.monotonic()
    weights, batches = fit_module("whole")
    seconds, steps = time.monotonic() - started, len(batches) // 2
    for kill in range(KILL_COUNT // 4):
        moment = rng.uniform(0.001, seconds / 2), rng.randint(2, steps) * (kill % 2)
        process = multiprocessing.get_context("fork").Process(target=run_until_killed, args=(f"run{kill}", *moment))
        process.start()
        process.join(90)
        assert process.exitcode == -signal.SIGKILL
        latest = max(Path(f"run{kill}").glob("*.ckpt"), key=lambda path: read_checkpoint(path)["global_step"])
        resumed, seen = fit_module(f"run{kill}", latest)
        assert list(seen.items()) == list(batches.items())[len(batches) - len(seen) :]
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0, msg=f"from {latest}")


def test_a_long_run_saves_by_time_by_default(backbone, monkeypatch):
    saved, clock = [], lambda: 240.0 * trainer.global_step
    trainer = tiny.create_trainer(enable_checkpointing=True, max_steps=12, limit_val_batches=0)
    monkeypatch.setattr("inrole.callbacks.latest.time", type("Clock", (), {"monotonic": staticmethod(clock)}))
    monkeypatch.setattr(trainer, "save_checkpoint", lambda *_: saved.append(trainer.global_step))
    trainer.fit(ResponseGenerator(backbone()), PersonaDataModule(tiny.generate_dialogues(30), batch_tokens=1))
    assert saved == [4, 8, 12]


@pytest.fixture
def fit(backbone):
    data = [
        "--data.source",
        tiny.write_jsonl(Path("data.jsonl"), tiny.generate_dialogues(12)),
        "--decoding.max_new_tokens",
        "2",
    ]
    return ["fit", "--config", "persona", "--model.backbone", backbone(), *data, *FLAGS]


def get_error_message(capsys, *args):
    with pytest.raises(SystemExit) as stopped:
        main(args)
    assert stopped.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


@contextmanager
def limit_file_size(size):
    """Writes past this size fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_keeps_the_previous_checkpoint(backbone):
    trainer = tiny.create_trainer(max_epochs=1)
    trainer.fit(ResponseGenerator(backbone()), PersonaDataModule(tiny.generate_dialogues(9)))
    trainer.save_checkpoint("kept/a.ckpt")
    before = Path("kept/a.ckpt").read_bytes()
    with limit_file_size(len(before) // 2), pytest.raises(OSError, match=r"a\.ckpt: .* Is the disk full\?"):
        trainer.save_checkpoint("kept/a.ckpt")
    assert [path.read_bytes() for path in Path("kept").iterdir()] == [before]


@pytest.mark.parametrize("module", [HistoryDataModule, PersonaDataModule])
def test_a_full_disk_leaves_no_partial_cache(module):
    path = Path("data.jsonl")
    if module is HistoryDataModule:
        tiny.write_messages(path, tiny.generate_messages(chats=99))
    else:
        tiny.write_jsonl(path, tiny.generate_dialogues(99))
    with limit_file_size(2000), pytest.raises(OSError, match=r"Is the disk full\?"):
        module(path)
    assert not list(Path("cache").rglob("plain.json")) and module(path).state_dict()


@pytest.mark.parametrize("fraction", [0, 0.001, 0.02, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(fit, capsys, fraction):
    main(fit)
    path = "runs/version_0/checkpoints/best.ckpt"
    os.truncate(path, int(Path(path).stat().st_size * fraction))
    assert "best.ckpt cannot be loaded: it is damaged" in get_error_message(capsys, *fit, "--ckpt_path", path)
    with pytest.raises(ValueError, match="it is damaged"):
        tiny.create_trainer().fit(ProfilePretrainer(), ContrastiveDataModule(tiny.generate_messages()), ckpt_path=path)


def test_a_changed_file_and_another_tokenizer_are_named(fit, backbone, capsys):
    main(fit)
    best = "runs/version_0/checkpoints/best.ckpt"
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("cat", "dog"))
    assert "the training data differs" in get_error_message(
        capsys, *fit, "--ckpt_path", best, "--trainer.max_epochs", "2"
    )

    Chatbot.load(best).save("saved")
    for directory in ("saved", shutil.copytree(backbone(), "other")):
        tokenizer_json = json.loads(Path(directory, "tokenizer.json").read_text())
        vocabulary = tokenizer_json["model"]["vocab"]
        vocabulary["x"], vocabulary["z"] = vocabulary["z"], vocabulary["x"]
        Path(directory, "tokenizer.json").write_text(json.dumps(tokenizer_json))
    assert "vocabularies differ" in get_error_message(capsys, "chat", "saved")
    with pytest.raises(ValueError, match="vocabularies differ"):
        tiny.create_trainer().test(ResponseGenerator("other"), PersonaDataModule("data.jsonl"), ckpt_path=best)
    transformers.GPT2Config().save_pretrained("other")
    assert "is not its model's" in get_error_message(capsys, *fit, "--model.backbone", "other")


class InfiniteLoss(TokenLoss):
    calls = 0

    def forward(self, log_probs, targets):
        self.calls += 1
        return ReplyNLL()(log_probs, targets) + (torch.inf if self.calls == 3 else 0)


@pytest.mark.parametrize(("losses", "lr"), [({"own": "InfiniteLoss"}, 1e-3), (None, 1e30)])
def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(backbone, losses, lr):
    module, latest = ResponseGenerator(backbone(), losses=losses, lr=lr, warmup=0), LatestCheckpoint(0, "kept")
    with pytest.raises(ValueError, match=r"not finite (at|after) step \d"):
        tiny.create_trainer(enable_checkpointing=True, callbacks=[latest]).fit(
            module, PersonaDataModule(tiny.generate_dialogues(9), batch_tokens=1)
        )
    [kept] = Path("kept").iterdir()
    assert all(weight.isfinite().all() for weight in torch.load(kept)["state_dict"].values())


def write_long_line(path):
    with gzip.open(path, "wb", 1) as file:
        for _ in range(files.MAX_LINE_LENGTH // 2**20 + 1):
            file.write(b"a" * 2**20)


def write_long_document(path):
    path.write_bytes(gzip.compress(b"[" + b"1," * 2**24 + b"\n", 1) * (files.MAX_DOCUMENT_LENGTH // 2**25 + 1))


def write_large_archive(path):
    member = tarfile.TarInfo("a.jsonl")
    member.size = files.MAX_EXTRACTED_BYTES + 1
    path.write_bytes(member.tobuf() + bytes(2**14))


def create_persona_writer(sentences):
    return lambda path: path.write_text(json.dumps({"persona": sentences, "turns": ["a", "b"]}))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.jsonl.gz", write_long_line, "line 1 is longer than"),
        ("a.json.gz", write_long_document, "it is over 1,073,741,824 characters"),
        ("a.jsonl", lambda path: path.write_text('{"turns": ' + "[" * 10**6), "nested too deeply"),
        ("a.json", lambda path: path.write_text('{"turns": ' + "[" * 10**6), "nested too deeply"),
        ("a.tar", write_large_archive, "unpacks to over"),
        ("a.jsonl", create_persona_writer(["a"] * 10_001), "over 10,000 sentences"),
        ("a.jsonl", create_persona_writer(["a" * 2**20, "a"]), "1,048,576 characters"),
    ],
)
def test_past_a_limit_input_is_refused_within_3_gib_and_30_seconds(name, write, message):
    write(Path(name))
    caps = "import resource as r; r.setrlimit(r.RLIMIT_DATA, (3 * 2**30,) * 2); r.setrlimit(r.RLIMIT_CPU, (30, 30))"
    code = f"{caps}; from inrole.cli.main import main; main(['import', {name!r}, '--out', 'out'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_just_under_the_limits_a_model_is_given_only_what_fits(load, monkeypatch):
    model, lengths = load(), []
    encode = type(model.layout.template).encode
    monkeypatch.setattr(type(model.layout.template), "encode", lambda *a: lengths.extend(map(len, a[2])) or encode(*a))
    long = "the old dog " * 10**6
    data = PersonaDataModule(test_source=[{"persona": [f"i am {i}" for i in range(10_000)], "turns": [long, long]}])
    [batch] = data.loader("test", model.layout, model.tokenizer)
    assert max(lengths) < 10**5 and batch.inputs.input_ids.numel() < 5200 and model.log_probs(batch).isfinite().all()
