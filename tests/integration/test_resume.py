"""What a checkpoint, a `config.yaml` or a logger says is what ran, for a subclass and after a resume too."""

import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from runs import FLAGS

from inrole import Chatbot
from inrole.callbacks import GenerationMetrics, LatestCheckpoint
from inrole.cli import lightning_cli
from inrole.datamodules import ContrastiveDataModule, PersonaDataModule
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.losses import ReplyNLL
from inrole.models import Decoding
from inrole.models.checkpoint import read_checkpoint, read_recipe

DIALOGUES = tiny.generate_dialogues(40)
SUBCLASS_SOURCE = """
import torch
from inrole.lightning_modules import ResponseGenerator


class Mine(ResponseGenerator):
    def __init__(self, alpha: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.alpha = alpha
        self.extra = torch.nn.Linear(2, 2)
"""


class GeneratorWithLayer(ResponseGenerator):
    def __init__(self, *args, alpha=1, **kwargs):
        super().__init__(*args, persona_order="given", **kwargs)
        self.save_hyperparameters()
        self.alpha = alpha
        self.extra = torch.nn.Linear(2, 2)


class GeneratorWithFixedArguments(ResponseGenerator):
    def __init__(self, name, alpha=1, lr=1.0):
        super().__init__(name, lr=lr / 1000, losses={"nll": ReplyNLL(smoothing=0.1)})
        self.alpha = alpha
        self.extra = torch.nn.Linear(2, 2)
        self.model.extra = torch.nn.Linear(2, 2)


class PretrainerWithLayer(ProfilePretrainer):
    def __init__(self, alpha=1, **kwargs):
        super().__init__(**kwargs)
        self.alpha = alpha
        self.extra = torch.nn.Linear(2, 2)


class RecordRates(Callback):
    def __init__(self):
        self.rates = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


def save_trained(module, data):
    trainer = tiny.create_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(module, data)
    trainer.save_checkpoint("trained.ckpt", weights_only=False)
    return "trained.ckpt"


@pytest.mark.parametrize("cls", [GeneratorWithLayer, GeneratorWithFixedArguments, PretrainerWithLayer])
def test_a_subclass_keeps_its_arguments_and_weights(backbone, cls):
    if cls is PretrainerWithLayer:
        module, data, base = cls(alpha=3), ContrastiveDataModule(tiny.generate_messages()), ProfilePretrainer
    else:
        module, data, base = cls(backbone(), alpha=3), PersonaDataModule(DIALOGUES), ResponseGenerator
    path = save_trained(module, data)
    loaded = cls.load_from_checkpoint(path)
    assert loaded.alpha == loaded.hparams.alpha == 3 and loaded.hparams == module.hparams
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert cls.load_from_checkpoint(path, alpha=4).alpha == 4
    with pytest.raises(ValueError, match=f"has no argument 'alpha'. It was saved by .*{cls.__name__}"):
        base.load_from_checkpoint(path)


def test_weights_and_arguments_that_cannot_be_restored_are_errors(backbone):
    module = ResponseGenerator(backbone())
    module.model.extra = torch.nn.Linear(2, 2)
    path = save_trained(module, PersonaDataModule(DIALOGUES))
    for load_model in (ResponseGenerator.load_from_checkpoint, Chatbot.load):
        with pytest.raises(ValueError, match=r"2 weights that .* does not take, such as model\.extra\.weight"):
            load_model(path)
    path = save_trained(GeneratorWithLayer(backbone(), alpha=torch.tanh), PersonaDataModule(DIALOGUES))
    with pytest.raises(ValueError, match="does not store the argument 'alpha'"):
        GeneratorWithLayer.load_from_checkpoint(path)
    assert GeneratorWithLayer.load_from_checkpoint(path, alpha=torch.tanh).alpha is torch.tanh


@pytest.mark.parametrize("logger_class", [CSVLogger, TensorBoardLogger])
def test_loggers_get_the_settings_of_model_data_and_trainer(backbone, logger_class):
    logger = logger_class("runs")
    module = GeneratorWithLayer(backbone(), alpha=3, lr=0.01)
    tiny.create_trainer(max_steps=1, logger=logger).fit(module, PersonaDataModule(DIALOGUES, batch_tokens=99))
    text = Path(logger.log_dir, "hparams.yaml").read_text()
    settings = yaml.safe_load(text)
    assert (settings["model"]["alpha"], settings["model"]["lr"], settings["trainer"]["max_steps"]) == (3, 0.01, 1)
    assert (settings["data"]["batch_tokens"], settings["data"]["val_fraction"]) == (99, 0.05)
    assert DIALOGUES[0].turns[0] not in text


@pytest.fixture
def resume_run(backbone, monkeypatch):
    """Train a subclass for an epoch, and return a function that resumes it for a second one."""
    Path("resumed_subclass.py").write_text(SUBCLASS_SOURCE)
    monkeypatch.syspath_prepend(".")
    data = ["--data.source", tiny.write_jsonl(Path("chats.jsonl"), DIALOGUES), "--data.batch_tokens", "256"]
    model = ["--model", "resumed_subclass.Mine", "--model.backbone", backbone(), "--decoding.max_new_tokens", "2"]
    settings = ["--model.alpha", "3", "--model.losses", "{nll: {class_path: ReplyNLL, init_args: {smoothing: 0.1}}}"]
    lightning_cli.run_lightning_cli(["fit", *model, *settings, *data, *FLAGS])
    [latest] = Path("runs/version_0/checkpoints").glob("epoch*.ckpt")

    def resume(*flags, config=None):
        given = ["--config", config] if config else [*model, *data, *FLAGS]
        return lightning_cli.run_lightning_cli(
            ["fit", *given, "--ckpt_path", str(latest), "--trainer.max_epochs", "2", *flags]
        )

    return resume


def read_model_config(version):
    return yaml.safe_load(Path(f"runs/version_{version}/config.yaml").read_text())["model"]["init_args"]


def test_the_config_of_a_resumed_run_states_what_ran(resume_run):
    assert resume_run().model.alpha == read_model_config(1)["alpha"] == 3
    assert read_model_config(1)["losses"]["nll"]["init_args"]["smoothing"] == 0.1
    assert resume_run(config="runs/version_1/config.yaml").model.losses["nll"].smoothing == 0.1
    assert resume_run("--model.alpha", "5").model.alpha == read_model_config(3)["alpha"] == 5


@pytest.mark.parametrize("is_flag", [True, False])
def test_a_new_learning_rate_takes_effect_on_resume(resume_run, is_flag):
    config = Path("runs/version_0/config.yaml")
    config.write_text(config.read_text().replace("weight_decay: 0.01", "weight_decay: 0.5"))
    cli = resume_run(
        "--model.lr", "0.0001", *["--model.weight_decay", "0.5"] * is_flag, config=None if is_flag else str(config)
    )
    group = cli.trainer.optimizers[0].param_groups[0]
    assert (group["initial_lr"], group["weight_decay"]) == (0.0001, 0.5)
    assert cli.trainer.lr_scheduler_configs[0].scheduler.base_lrs[0] == 0.0001
    [latest] = Path("runs/version_1/checkpoints").glob("epoch*.ckpt")
    checkpoint = read_checkpoint(latest)
    assert read_model_config(1)["lr"] == checkpoint["hyper_parameters"]["lr"] == read_recipe(checkpoint)["lr"] == 0.0001


def test_a_flag_that_cannot_take_effect_is_refused_by_name_and_value(resume_run):
    for flag, value, message in (
        ("--trainer.accumulate_grad_batches", "4", "trainer.accumulate_grad_batches is 4, but the checkpoint has 1"),
        ("--model.persona_order", "given", "model.persona_order is 'given', but the checkpoint has 'set'"),
        ("--model.losses.nll", "ReplyNLL", "model.losses is .* but the checkpoint has .*'smoothing': 0.1"),
        ("--data.batch_tokens", "512", "data.batch_tokens is 512, and was 256"),
    ):
        with pytest.raises(ValueError, match=message):
            resume_run(flag, value)


def test_the_best_checkpoint_is_that_of_the_whole_run(backbone):
    class ScriptedValidation(ResponseGenerator):
        def validation_step(self, batch, batch_idx):
            self.log("val/nll", {2: 5.0, 4: 1.0, 6: 3.0}.get(self.global_step, 4.0), batch_size=1)

    def fit_until(step, ckpt_path=None):
        every_third = ModelCheckpoint(every_n_train_steps=3, save_top_k=-1)
        options = {"enable_checkpointing": True, "logger": CSVLogger("runs", ""), "val_check_interval": 2}
        trainer = tiny.create_trainer(max_steps=step, callbacks=[every_third], **options)
        module = ScriptedValidation(backbone())
        trainer.fit(module, PersonaDataModule(DIALOGUES, batch_tokens=128), ckpt_path=ckpt_path)
        return Path(trainer.checkpoint_callback.best_model_path)

    fit_until(4)
    # The best is from after the checkpoint that is resumed, and the second run does not reach that score again.
    ScriptedValidation.validation_step = lambda self, *_: self.log("val/nll", 3.0, batch_size=1)
    best = fit_until(8, "runs/version_0/checkpoints/epoch=0-step=3.ckpt")
    assert best == Path("runs/version_1/checkpoints/best.ckpt").resolve()
    assert best.read_bytes() == Path("runs/version_0/checkpoints/best.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("hook", "index", "saved_step"),
    [("on_train_batch_start", 2, 2), ("on_train_batch_start", 3, 2), ("on_validation_batch_start", 0, 3)],
)
def test_sigterm_saves_a_checkpoint_that_resumes_exactly(backbone, hook, index, saved_step):
    def send_sigterm(trainer, module, batch, batch_idx):
        if batch_idx == index:
            os.kill(os.getpid(), signal.SIGTERM)

    class RecordValidation(Callback):
        def on_validation_end(self, trainer, module):
            scores[trainer.global_step] = float(trainer.callback_metrics["val/nll"])

    def fit_module(*callbacks, directory="interrupted", ckpt_path=None):
        module, data = ResponseGenerator(backbone()), PersonaDataModule(DIALOGUES, batch_tokens=48, val_fraction=0.4)
        options = {"accumulate_grad_batches": 2, "val_check_interval": 6, "enable_checkpointing": True}
        callbacks = [*callbacks, RecordValidation(), LatestCheckpoint(dirpath=directory)]
        tiny.create_trainer(max_steps=7, callbacks=callbacks, **options).fit(module, data, ckpt_path=ckpt_path)
        return module.state_dict()

    scores, interrupter, handler = {}, Callback(), signal.getsignal(signal.SIGTERM)
    setattr(interrupter, hook, send_sigterm)
    with pytest.raises(SystemExit):
        fit_module(interrupter)
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = fit_module(ckpt_path=f"interrupted/epoch=0-step={saved_step}.ckpt")
    resumed_scores, scores = scores, {}
    torch.testing.assert_close(resumed, fit_module(directory="unbroken"), rtol=0, atol=0)
    assert resumed_scores == scores


@pytest.mark.parametrize(
    ("stage", "interrupted_function", "expected_files"),
    [
        ("test", "inrole.evaluation.likelihood.rescore_rows", ["predictions.jsonl"]),
        ("predict", "inrole.lightning_modules.ResponseGenerator.predict_step", []),
    ],
)
def test_sigterm_ends_inference_at_once(backbone, monkeypatch, stage, interrupted_function, expected_files):
    def send_sigterm(*args, **kwargs):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("The run continued after SIGTERM.")

    def record_signal(signal_number, frame):
        received_signals.append(signal_number)

    received_signals = []
    monkeypatch.setattr(interrupted_function, send_sigterm)
    trainer = tiny.create_trainer(callbacks=[GenerationMetrics(Decoding(2))], default_root_dir="output")
    previous_handler = signal.signal(signal.SIGTERM, record_signal)
    try:
        with pytest.raises(SystemExit):
            getattr(trainer, stage)(ResponseGenerator(backbone()), PersonaDataModule(DIALOGUES, test_fraction=0.2))
        assert signal.getsignal(signal.SIGTERM) == record_signal
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received_signals == [signal.SIGTERM]
    assert [path.name for path in Path("output").rglob("*.json*")] == expected_files


@pytest.mark.parametrize("limits", [{"max_epochs": 100}, {"max_epochs": -1}, {"max_steps": 20}])
def test_the_schedule_spans_the_run_that_max_time_allows(backbone, monkeypatch, limits):
    """Each step takes one second. Either the time limit or the step limit ends the run after 20 steps."""
    recorder = RecordRates()
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: float(len(recorder.rates)))
    seconds = 1000 if "max_steps" in limits else 20
    trainer = tiny.create_trainer(max_time={"seconds": seconds}, callbacks=[recorder], limit_val_batches=0, **limits)
    trainer.fit(ResponseGenerator(backbone(), lr=1e-3, warmup=0.2), PersonaDataModule(DIALOGUES, batch_tokens=256))
    assert len(recorder.rates) == 20 and recorder.rates[:5] == sorted(recorder.rates[:5])
    assert recorder.rates[4:] == pytest.approx([1e-3 * (20 - step) / 16 for step in range(4, 20)], abs=2e-6)


@pytest.mark.parametrize("strategy_class", [FSDPStrategy, ModelParallelStrategy])
def test_a_sharding_strategy_is_refused(backbone, strategy_class):
    module, trainer = ResponseGenerator(backbone()), tiny.create_trainer()
    trainer._accelerator_connector.strategy = strategy_class()  # Lightning selects FSDP only on a GPU
    module.trainer = trainer
    with pytest.raises(ValueError, match=f"trainer.strategy is {strategy_class.__name__}"):
        module.setup("fit")


@pytest.mark.parametrize("recipe", ["history-pretrain", "mcp-pretrain"])
def test_a_null_encoder_backbone_is_no_backbone(recipe):
    source = tiny.write_messages(Path("log.jsonl"), tiny.generate_messages())
    flags = ["--data.source", source, "--data.cleaning", "voice", "--model.encoder.habits", "64", *FLAGS]
    cli = lightning_cli.run_lightning_cli(
        ["fit", "--config", recipe, "--model.encoder.backbone", "null", *flags, "--trainer.max_steps", "1"]
    )
    assert cli.model.encoder.settings.backbone is None and cli.model.encoder.utterances is None
