"""Time and memory measurement, shared by inrole and its peers, and runs of the shipped recipes."""

import json
import logging
import math
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import inrole
from inrole.callbacks import GenerationMetrics
from inrole.cli import lightning_cli
from inrole.console import quiet_libraries
from inrole.datamodules.readers import read_dialogues
from inrole.evaluation.scoring import Scoring
from inrole.lightning_modules import ResponseGenerator
from inrole.models import Batch, Decoding, Dialogue
from inrole.models.ops.onednn_linear import apply_onednn_linear, select_matmul_backend
from inrole.utils.malloc import reuse_freed_memory

SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
QUIET_TRAINER = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Result(NamedTuple):
    """The output of one part of a benchmark: ratios against peers, and absolute figures, each by label."""

    ratios: dict[str, float]
    figures: dict[str, float]


def merge_results(results: Iterable[Result]) -> dict[str, Any]:
    """Merge `results` into the dictionary that `run.py` prints."""
    ratios = {}
    figures = {}
    for result in results:
        ratios |= result.ratios
        figures |= result.figures
    return {"ratios": ratios, "figures": figures}


def is_selected(options: Namespace, part: str) -> bool:
    """Whether `options.only` is unset or includes `part`."""
    return not options.only or part in options.only


def silence_logging() -> None:
    quiet_libraries()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def resolve_corpus(options: Namespace, name: str) -> str:
    """`options.data`, or else the copy of the corpus `name` in `SHARED_DATA_DIRECTORY`, or else `name`."""
    directory = SHARED_DATA_DIRECTORY / name.replace("-", "")
    return options.data or (str(directory) if directory.is_dir() else name)


def read_all_dialogues(source: str) -> list[Dialogue]:
    """The dialogues of all splits of `source`."""
    return [dialogue for split in read_dialogues(source).values() for dialogue in split]


def fit_recipe(recipe: str, options: Namespace, **sections: dict[str, Any]) -> lightning_cli.InroleCLI:
    """Run `inrole fit` without validation or output files.

    Args:
        recipe: The names of a shipped recipe and of any overlays, separated by spaces.
        options: Supplies the seed, and the flags that `run.py` does not know, which take precedence.
        sections: Overrides for the config's `model`, `data` and `trainer` sections.
    """
    sections["trainer"] = QUIET_TRAINER | {"limit_val_batches": 0, "devices": 1} | sections.get("trainer", {})
    flags = [
        f"--{section}.{name}={value if isinstance(value, str) else json.dumps(value)}"
        for section, values in sections.items()
        for name, value in values.items()
    ]
    args = [
        "fit",
        *(f"--config={name}" for name in recipe.split()),
        f"--seed_everything={options.seed}",
        *flags,
        *options.flags,
    ]
    return lightning_cli.run_lightning_cli(args, save_config_callback=None)


def fit_or_load(name: str, recipe: str, options: Namespace, **sections: dict[str, Any]) -> Path:
    """Return the checkpoint `name` in `options.directory`. If it is missing, `fit_recipe` gets the other arguments."""
    path = options.directory / f"{name}.ckpt"
    if not path.exists():
        fit_recipe(recipe, options, **sections).trainer.save_checkpoint(path, weights_only=True)
    return path


def run_test(
    path: Path, data: lightning.LightningDataModule, decoding: dict[str, Any], scoring: Scoring, options: Namespace
) -> dict[str, float]:
    """Return the test scores of the checkpoint at `path`. The predictions are written to `options.directory`."""
    metrics = GenerationMetrics(Decoding(**decoding), scoring)
    trainer = inrole.Trainer(devices=1, callbacks=[metrics], default_root_dir=options.directory, **QUIET_TRAINER)
    trainer.test(ResponseGenerator.load_from_checkpoint(path), data, verbose=False)
    return metrics.results["scores"]


def read_clock() -> float:
    """`time.perf_counter()`, after any queued CUDA kernels have finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_with_result[T](function: Callable[[], T]) -> tuple[float, T]:
    """The seconds that `function` takes, and its return value."""
    start = read_clock()
    value = function()
    return read_clock() - start, value


def time_call(function: Callable[[], object]) -> float:
    """The seconds that `function` takes."""
    start = read_clock()
    function()
    return read_clock() - start


def time_with_warm_heap(function: Callable[[], object]) -> float:
    """Time `function` with 4 GiB of pages already mapped, so peers get the allocator setting of `inrole.Trainer`."""
    if torch.cuda.is_initialized():
        return time_call(function)
    with reuse_freed_memory():
        torch.ones(2**30)
        return time_call(function)


def time_interleaved(timers: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Call the warmed-up `timers` in turn, `repeats` times, and return the median of the seconds that each reports."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(repeats):
        for name, timer in timers.items():
            seconds[name].append(timer())
    for name, values in seconds.items():
        print(f"{name:20}" + "".join(f"{value:9.3f} s" for value in values), file=sys.stderr)
    return {name: statistics.median(values) for name, values in seconds.items()}


def create_autocast(device: str) -> torch.autocast:
    """The precision that `inrole.Trainer` selects on `device`, for the peers."""
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def load_peer_network(name: str, **options: Any) -> Any:
    """Load the causal LM `name` with `from_pretrained(**options)`.

    It gets inrole's linear layers, so that no ratio comes from a faster matmul backend.
    """
    network = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False, **options)
    apply_onednn_linear(network)
    return network


def assert_losses_close(loss: float, peer_loss: float, device: str) -> None:
    """Check that both sides computed the same loss.

    Args:
        loss: inrole's loss.
        peer_loss: The peer's loss.
        device: Selects the tolerance: fp32 on "cpu", otherwise bf16.
    """
    tolerance = 1e-4 if device == "cpu" else 2e-2
    assert math.isclose(loss, peer_loss, rel_tol=tolerance), f"{loss=} differs from {peer_loss=}"


class FitRecorder(lightning.Callback):
    """Fits a module with the public classes, and records each step's batch, loss and duration.

    Args:
        module: The LightningModule.
        data: The DataModule.
        device: The Trainer's accelerator.
    """

    def __init__(self, module: Any, data: Any, device: str) -> None:
        self.module = module
        self.data = data
        self.device = device

    def fit(self, **limits: int) -> None:
        """Fit with a new Trainer. `limits` are its arguments, such as `max_steps`."""
        self.batches: list[Any] = []
        self.losses: list[float] = []
        self.seconds: list[float] = []
        trainer = inrole.Trainer(
            accelerator=self.device, devices=1, limit_val_batches=0, callbacks=[self], **QUIET_TRAINER, **limits
        )
        trainer.fit(self.module, self.data)

    def time_warm_step(self) -> float:
        """The seconds of a step after the first, which also allocates the optimizer state."""
        time_with_warm_heap(lambda: self.fit(max_steps=2 if self.device == "cpu" else 4))
        return self.seconds[-1]

    def compute_mean_loss(self) -> float:
        token_counts = [len(batch.labels.targets) for batch in self.batches]
        return sum(loss * count for loss, count in zip(self.losses, token_counts, strict=True)) / sum(token_counts)

    def on_train_start(self, *_: Any) -> None:
        self.start_time = read_clock()

    def on_train_batch_end(self, _: Any, __: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.seconds.append(read_clock() - self.start_time)  # includes collation
        self.batches.append(batch)
        self.losses.append(float(outputs["loss"]))
        self.start_time = read_clock()


def _count_matmul_parameters(module: torch.nn.Module) -> int:
    embedding_ids = {id(child.weight) for child in module.modules() if isinstance(child, torch.nn.Embedding)}
    return sum(parameter.numel() for parameter in module.parameters() if id(parameter) not in embedding_ids)


def count_useful_flop(model: Any, batch: Batch) -> float:
    """6 x each parameter of `model` x the non-padding tokens of `batch` that use it. Embedding lookups count as 0."""
    network = model.network
    if model.layout.encoder_decoder:
        cross_attention_parameters = sum(
            _count_matmul_parameters(module)
            for name, module in network.named_modules()
            if name.endswith(("encoder_attn.k_proj", "encoder_attn.v_proj"))
        )
        input_parameters = _count_matmul_parameters(network.get_encoder()) + cross_attention_parameters
        target_parameters = _count_matmul_parameters(network.get_decoder()) - cross_attention_parameters
    else:
        # The last MLP runs on reply tokens only.
        target_parameters = _count_matmul_parameters(model.packed_forward.blocks[-1].mlp)
        input_parameters = _count_matmul_parameters(network.base_model) - target_parameters
    target_parameters += model.head.weight.numel()
    return 6.0 * (input_parameters * int(batch.inputs.lengths.sum()) + target_parameters * len(batch.labels.targets))


def measure_peak_flops(device: str = "cpu") -> float:
    """The highest FLOP/s of one matmul on `device`, over a few shapes: in fp32 on a CPU, and in bf16 on a GPU."""
    scale = 1 if device == "cpu" else 8
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    rates = []
    for shape in ((2048, 2048, 2048), (2048, 768, 3072), (3072, 2048, 768), (8192, 768, 512)):
        m, k, n = (size * scale for size in shape)
        a, b, out = (torch.randn(size, dtype=dtype, device=device) for size in ((m, k), (k, n), (m, n)))
        with select_matmul_backend(a, b.T):
            seconds = min(time_call(lambda a=a, b=b, out=out: torch.mm(a, b, out=out)) for _ in range(6))
        rates.append(2 * m * k * n / seconds)
    return max(rates)


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """The peak tensor memory that `function` allocates, beyond what existed before the call."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    allocated = 0
    peak = 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            allocated += event.nbytes()
            peak = max(peak, allocated)
    return peak
