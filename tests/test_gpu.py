"""Behaviour that can differ on a CUDA GPU. These tests run offline. Without a GPU they run on the CPU, also in bf16."""

import copy

import pytest
import tiny
import torch

from inrole import Chatbot, metrics
from inrole.callbacks import GenerationMetrics, UserMatching
from inrole.datamodules import ContrastiveDataModule, HistoryDataModule, PersonaDataModule
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.lightning_modules.objective import compute_losses
from inrole.losses import ConsistencyKL, InfoNCE, ReplyNLL
from inrole.models import Decoding, Lora

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = {"accelerator": DEVICE, "devices": 1, "precision": None if DEVICE == "cuda" else "bf16-mixed"}
MESSAGES = tiny.generate_messages(chats=24, people=8)
KINDS = ["gpt2", "llama", "bart"]


def create_pretrainer(settings):
    losses = {task: InfoNCE(learn_temperature=True) for task in ("response", "sequence", "user", "sample")}
    return ProfilePretrainer(settings(), losses=losses, dropout=0.0)


def create_generator(directory, settings):
    losses = {"nll": ReplyNLL(), "kl": ConsistencyKL()}
    speaker = {"encoder": settings(), "train_encoder": True, "retrieve": 2}
    return ResponseGenerator(directory, "given", losses=losses, dropout=0.0, lr=3e-3, **speaker)


def assert_same_gradients_on_both_devices(module, batch, compute_loss):
    device_module = copy.deepcopy(module).to(DEVICE)
    device_gradients = tiny.compute_gradients(device_module, compute_loss(device_module, batch.to(DEVICE)))
    actual = {name: gradient.cpu() for name, gradient in device_gradients.items()}
    tiny.assert_same_gradients(actual, tiny.compute_gradients(module, compute_loss(module, batch)), 1e-3)


def compute_pretrainer_loss(module, batch):
    return sum(losses.mean() for losses, _ in module.compute_task_losses(batch).values())


def compute_generator_loss(module, batch):
    return compute_losses(module.model, batch, list(module.losses.values()))[0]


def test_pretrainer_gradients_match_cpu(settings):
    module = create_pretrainer(settings)
    batch = next(
        iter(ContrastiveDataModule(MESSAGES, batch_users=8).loader("train", module.encoder.layout, module.losses))
    )
    assert_same_gradients_on_both_devices(module, batch, compute_pretrainer_loss)


@pytest.mark.parametrize("kind", KINDS)
def test_generator_gradients_match_cpu(backbone, settings, kind):
    module = create_generator(backbone(kind), settings)
    batch = next(iter(HistoryDataModule(MESSAGES).loader("train", module.model, second_order=True)))
    assert_same_gradients_on_both_devices(module, batch, compute_generator_loss)


def test_pretrainer_trains_in_bf16_by_default(settings):
    module = create_pretrainer(settings)
    data = ContrastiveDataModule(MESSAGES, batch_users=8)
    trainer = tiny.create_trainer(**BF16, max_steps=60, gradient_clip_val=1, callbacks=[UserMatching()])
    trainer.fit(module, data)
    assert trainer.precision == "bf16-mixed" and trainer.optimizers[0].defaults["fused"]
    assert trainer.callback_metrics["train/sample_accuracy"] > 0.6 and trainer.callback_metrics["val/mrr"] > 0.6
    on_cpu = module.encoder.profile_vectors([["i sing"], []])
    torch.testing.assert_close(module.encoder.to(DEVICE).profile_vectors([["i sing"], []]), on_cpu, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("history", [False, True])
def test_generator_trains_in_bf16_and_inference_matches_cpu(backbone, settings, kind, history):
    module = create_generator(backbone(kind), settings) if history else ResponseGenerator(backbone(kind), lr=3e-3)
    if history:
        data = HistoryDataModule(MESSAGES, batch_tokens=256)
    else:
        data = PersonaDataModule(tiny.generate_dialogues(60), batch_tokens=256)

    def run_test(decoding, **options):
        trainer = tiny.create_trainer(callbacks=[GenerationMetrics(decoding)], **BF16 | options)
        return trainer.test(module, data, verbose=False)[0]

    before = run_test(Decoding(4, top_p=0.9))
    tiny.create_trainer(**BF16, max_steps=20, gradient_clip_val=1, limit_val_batches=0).fit(module, data)
    assert run_test(Decoding(4, num_beams=3))["test/nll"] < before["test/nll"] - 0.3
    on_cpu = run_test(Decoding(4), accelerator="cpu", precision="32-true")
    assert run_test(Decoding(4), precision="32-true") == pytest.approx(on_cpu, rel=1e-3)
    assert run_test(Decoding(4))["test/nll"] == pytest.approx(on_cpu["test/nll"], rel=2e-2)

    Chatbot(module.model).save("saved")
    prompt = {"turns": ["what ?"], "persona": ["i sing", "no"], "history": ["the old dog"] if history else []}
    device_bot = Chatbot.load("saved", bf16=False)
    cpu_bot = Chatbot.load("saved", "cpu")
    assert device_bot.model.device.type == DEVICE
    assert device_bot.reply(**prompt, max_new_tokens=6) == cpu_bot.reply(**prompt, max_new_tokens=6)
    assert device_bot.log_prob("yes", **prompt) == pytest.approx(cpu_bot.log_prob("yes", **prompt), rel=1e-4)
    chat = device_bot.chat(prompt["persona"], prompt["history"], max_new_tokens=6)
    assert "".join(chat.say("what ?")) == cpu_bot.reply(**prompt, max_new_tokens=6)
    bf16_bot = Chatbot.load("saved", bf16=True)
    assert bf16_bot.log_prob("yes", **prompt) == pytest.approx(cpu_bot.log_prob("yes", **prompt), rel=0.05)
    assert isinstance("".join(bf16_bot.chat(prompt["persona"], prompt["history"], max_new_tokens=3).say("what ?")), str)
    bf16_bot.save("saved again")
    assert bf16_bot.model.network.dtype == torch.bfloat16
    assert Chatbot.load("saved again", "cpu").log_prob("yes", **prompt) == cpu_bot.log_prob("yes", **prompt)


def test_metrics_match_cpu():
    rows = [
        {"prediction": dialogue.turns[0], "reference": dialogue.turns[1], "persona": dialogue.persona}
        for dialogue in tiny.generate_dialogues(200)
    ]
    table = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    on_device = metrics.score(rows, vectors=lambda words: table[: len(words)], device=DEVICE)
    on_cpu = metrics.score(rows, vectors=lambda words: table[: len(words)], device="cpu")
    assert on_device.summary() == pytest.approx(on_cpu.summary(), abs=1e-6) and on_device.summary()["cider"] > 0


@pytest.mark.skipif(DEVICE != "cuda", reason="there is no CUDA GPU; test_host_sync.py checks this without one")
@pytest.mark.parametrize("kind", [*KINDS, "lora", "stage 1"])
def test_cuda_training_step_has_no_host_sync(backbone, settings, kind):
    if kind == "stage 1":
        module = create_pretrainer(settings)
    elif kind == "lora":
        module = ResponseGenerator(backbone("llama"), lora=Lora())
    else:
        module = create_generator(backbone(kind), settings)
    training_step = module.training_step

    def run_step_with_sync_check(batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")  # the first step initializes state
        try:
            return training_step(batch, batch_idx)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    module.training_step = run_step_with_sync_check
    if kind == "stage 1":
        data = ContrastiveDataModule(MESSAGES, batch_users=8, epoch_batches=4)
    else:
        data = HistoryDataModule(MESSAGES, batch_tokens=512)
    trainer = tiny.create_trainer(**BF16, max_steps=4, limit_val_batches=0)
    trainer.fit(module, data)
    assert trainer.global_step == 4
