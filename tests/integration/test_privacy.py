"""Secrets are planted in a chat, every command that writes a file is run, and every byte written is searched."""

import os
import random
import string
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import wandb
from stdnum import iban, luhn

from inrole.cli import main
from inrole.utils.pii import REDACTED_KINDS

LOGGERS = {
    "csv": ["--trainer.logger", "{class_path: CSVLogger, init_args: {save_dir: runs}}"],
    "tensorboard": ["--trainer.logger", "{class_path: TensorBoardLogger, init_args: {save_dir: runs}}"],
    "wandb": ["--config", "wandb"],
}


def generate_secrets(rng):
    """Pairs of a message's frame and a secret."""

    def draw(alphabet, length):
        return "".join(rng.choices(alphabet, k=length))

    def draw_digits(length):
        return draw("123456789", length)

    alphanumeric = string.ascii_letters + string.digits
    card = "4" + draw_digits(14)
    card += luhn.calc_check_digit(card)
    account = "WEST" + draw_digits(14)
    return [
        ("wifi password is {}", draw(string.ascii_letters, 7) + "&3x"),
        ("your code is {}", draw_digits(6)),
        ("use {}", "sk-proj-" + draw(alphanumeric, 40)),
        ("{}", "ghp_" + draw(alphanumeric, 36)),
        ("id {}", "AKIA" + draw(string.ascii_uppercase, 16)),
        ("https://example.org/a?token={}", draw(alphanumeric, 12)),
        ("https://example.org/j/1?pwd={}", draw(alphanumeric, 12)),
        ("write to {}@example.org", draw(string.ascii_lowercase, 10)),
        ("call {}", f"6{draw_digits(2)} {draw_digits(3)} 000"),
        ("card {}", rng.choice("\t,").join(card[start : start + 4] for start in range(0, 16, 4))),
        ("pay {} today", f"GB{iban.calc_check_digits(f'GB00{account}')}{account}"),
    ]


def write_whatsapp_chats(directory, rng):
    """Write chats between Ana and people who are named by their numbers, and return all secrets."""
    planted = generate_secrets(rng)
    numbers = [f"+44 7700 900{suffix}" for suffix in rng.sample(range(100, 1000), 3)]
    directory.mkdir()
    for number in numbers:
        lines = []
        for minute in range(44):
            frame, secret = planted[minute % len(planted)]
            author = number if minute % 2 else "Ana"
            lines.append(
                f"14/03/2024, 10:{minute:02} - {author}: {frame.format(secret)}\n{tiny.generate_sentence(rng)}\n"
            )
        (directory / f"WhatsApp Chat with {number}.txt").write_text("".join(lines))
    return [secret for _, secret in planted] + [number.removeprefix("+44 ") for number in numbers]


def read_decompressed(path):
    content = path.read_bytes()
    if path.suffix == ".parquet":
        content += str(
            [column.to_pylist() for column in pq.read_table(path).columns if "string" in str(column.type)]
        ).encode()
    if path.suffix == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    return content


def find_leaks(paths, secrets):
    forms = {form.encode() for secret in secrets for form in (secret, repr(secret)[1:-1], secret.partition("&")[0])}
    contents = {path: read_decompressed(path) for path in paths}
    return [(str(path), form) for path, content in contents.items() for form in forms if form in content]


@pytest.fixture
def umask_022():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize(("seed", "logger"), enumerate(LOGGERS))
def test_no_command_writes_a_planted_secret(backbone, tmp_path, monkeypatch, umask_022, seed, logger):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    secrets = write_whatsapp_chats(Path("chats"), random.Random(seed))
    flags = [*LOGGERS[logger], "--trainer.accelerator", "cpu", "--decoding.max_new_tokens", "3"]
    data = ["--data.source", "mine/messages.parquet", "--data.test_fraction", "0.3"]

    def run_lightning(*args):
        previous = set(Path("runs/lightning_logs").glob("*"))
        main([*args, *flags])
        wandb.finish()
        [directory] = set(Path("runs/lightning_logs").glob("*")) - previous
        return directory

    def fit_recipe(recipe, *args):
        """Train, and return the flags that name the run's config and its checkpoint."""
        previous = set(Path("runs").rglob("*.ckpt"))
        directory = run_lightning("fit", "--config", recipe, *data, "--trainer.max_epochs", "1", *args)
        checkpoint = min(set(Path("runs").rglob("*.ckpt")) - previous)
        return ["--config", str(directory / "config.yaml"), "--ckpt_path", str(checkpoint)]

    main(["import", "chats", "--out", "mine", "--me", "Ana"])
    stage_1 = fit_recipe("history-pretrain", "--data.epoch_batches", "2")
    for vectors in ("profiles", "utterances"):
        run_lightning("predict", *stage_1, "--data.predict", vectors)
    stage_2 = fit_recipe("history", "--model.backbone", backbone(), "--model.init_from", stage_1[-1])
    analyses = ["--config", "audit", "--trainer.callbacks.settings.max_orders", "2", "--config", "history-length"]
    tested = run_lightning("test", *stage_2, *analyses, "--trainer.callbacks.lengths", "[0, 2]")
    run_lightning("predict", *stage_2)
    main(["report", str(tested), "--out", "report.html"])
    main(["sheets", str(tested), "--out", "sheets"])
    main(["export", stage_2[-1], "--out", "exports/history", "--history", "mine/messages.parquet"])
    speaker = fit_recipe("speaker", "--model.network.width", "8")
    main(["export", speaker[-1], "--out", "exports/speaker", "--history", "mine/messages.parquet"])
    me = fit_recipe("me", "--model.backbone", backbone("llama"), "--trainer.val_check_interval", "1.0")
    main(["export", me[-1], "--out", "exports/plain", "--plain", "--persona", f"my pin is {secrets[1]}"])

    wandb.teardown()  # which flushes its files

    table = Path("mine/messages.parquet")
    written = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "chats" and path != table]
    assert len({form for _, form in find_leaks([table], secrets)}) >= len(secrets)
    assert find_leaks(written, secrets) == []
    assert (
        "[SECRET]" in (tested / "predictions.jsonl").read_text() and "[PHONE]#" in (tested / "scores.jsonl").read_text()
    )
    card = Path("exports/history/README.md").read_text()
    assert all(description in card for description in REDACTED_KINDS.values())

    modes = {path: path.stat().st_mode & 0o777 for path in [table, *written] if path.stat().st_size}
    assert {mode for path, mode in modes.items() if path.parts[0] == "exports"} == {0o644}
    quoting = [path for path in modes if path.parts[0] != "exports" and b"[SECRET]" in read_decompressed(path)]
    private = [table, *quoting, *(path for path in modes if path.suffix in (".ckpt", ".parquet", ".yaml"))]
    assert len(quoting) > 5 and [path for path in private if modes[path] != 0o600] == []


def test_a_card_lists_only_what_an_earlier_release_redacted(capsys):
    main(["export", str(Path(__file__).parents[1] / "formats/1/generator.ckpt"), "--out", "exported"])
    card = Path("exported/README.md").read_text()
    assert "were masked before training: e-mail addresses; phone numbers; card numbers." in card
    assert "were NOT masked before training: IBANs; credentials" in card
