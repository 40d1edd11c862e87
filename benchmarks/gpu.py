"""The GPU's checks, then `train`, `evaluate` and `pretrain` in mixed bf16, on random models and generated text.

It needs no network. The text has about the lengths of Persona-Chat's and of chitchat's. Training is compiled, as in a
long run. TRL is left out, and the Liger peer needs `pip install liger-kernel`. Without a CUDA GPU the same code runs on
the CPU, in fp32 and with small models, which shows that it works and nothing more.
"""

import json
import random
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import chat
import evaluate
import numpy as np
import pretrain
import torch
import train
import transformers
from gpu_peers import PlainLoopPeer
from measure import (
    FitRecorder,
    Result,
    assert_losses_close,
    count_useful_flop,
    measure_peak_flops,
    merge_results,
    time_call,
    time_interleaved,
)
from tokenizers import Tokenizer, models, pre_tokenizers

from inrole.datamodules import PersonaDataModule
from inrole.lightning_modules import ResponseGenerator
from inrole.models import Decoding, Dialogue, Lora

# Dialogues of 7 replies per step, and the peer's micro-batch size.
STEP_SIZES = {"gpt2": (32, 56), "llama_1b": (16, 16)}
PLAIN_LOOP_CASES = {
    "gpt2": [("sft_vs_transformers", None)],
    "llama_1b": [("sft_vs_liger", None), ("lora_vs_liger", Lora())],
}
MAX_NEW_TOKENS = 14  # a randomly initialized model never generates the EOS token
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCH_DIALOGUES = 250 if DEVICE == "cuda" else 30
WORD_COUNT = 30_000 if DEVICE == "cuda" else 2000
TEST_NAMES = ("test_gpu.py", "test_host_sync.py", "lightning_modules/test_compilation.py")
TEST_PATHS = [Path(__file__).resolve().parents[1] / "tests" / name for name in TEST_NAMES]
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": True}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "vocab_size": 152_064, "dtype": "bfloat16"}
SMALL = {
    "num_key_value_heads": 8,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
ARCHITECTURES = {
    "gpt2": (transformers.AutoModelForCausalLM, transformers.GPT2Config, {}),
    "llama_1b": (transformers.AutoModelForCausalLM, transformers.LlamaConfig, LLAMA_1B),
    "qwen_7b": (transformers.AutoModelForCausalLM, transformers.Qwen2Config, QWEN_7B),
    "bert": (transformers.AutoModel, transformers.BertConfig, {}),
}


def _save_random_model(directory: Path, architecture: str) -> str:
    vocabulary = {f"w{i}": i for i in range(WORD_COUNT)} | {"</s>": WORD_COUNT}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "</s>")
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **special_tokens)
    tokenizer.save_pretrained(directory)
    model_class, config_class, sizes = ARCHITECTURES[architecture]
    if DEVICE != "cuda":
        sizes = SMALL | {"vocab_size": WORD_COUNT + 1}
    config = config_class(**sizes, bos_token_id=WORD_COUNT, eos_token_id=WORD_COUNT)
    with torch.device(DEVICE):
        model_class.from_config(config).save_pretrained(directory)
    return str(directory)


def _generate_text(rng: np.random.Generator, median: float, sigma: float) -> str:
    return " ".join(f"w{word}" for word in rng.integers(WORD_COUNT, size=1 + int(median * rng.lognormal(0, sigma))))


def _time_against_plain_loop(options: Namespace, pool: list[Dialogue], label: str, lora: Lora | None) -> Result:
    """Steps at the default `batch_tokens`, after those that compile and warm up."""
    dialogues = random.Random(0).sample(pool, EPOCH_DIALOGUES)
    recorder = train.create_recorder(
        options.model, dialogues, DEVICE, single_batch=False, persona_order="given", lora=lora
    )
    recorder.fit()
    use_liger = "liger" in label and DEVICE == "cuda"
    peer = PlainLoopPeer(options.model, recorder.batches[1:], DEVICE, lora, use_liger)
    assert_losses_close(recorder.losses[-1], peer.run_epoch(), DEVICE)

    def time_inrole_epoch() -> float:
        recorder.fit()
        return sum(recorder.seconds[1:])

    seconds = time_interleaved(
        {f"{label}_peer": lambda: time_call(peer.run_epoch), f"{label}_ours": time_inrole_epoch}, options.repeats
    )
    return Result(
        {label: seconds[f"{label}_peer"] / seconds[f"{label}_ours"]}, seconds | {f"{label}_steps": len(peer.inputs)}
    )


def _measure_qlora_memory(model: str, pool: list[Dialogue]) -> dict[str, Any]:
    """The peak of reserved GPU memory, in steps with the model and the batches of the recipe `chat-7b`."""
    module = ResponseGenerator(model, lora=Lora(load_in_4bit=True))
    recorder = FitRecorder(module, PersonaDataModule(pool, batch_tokens=1024), DEVICE)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    recorder.fit(max_steps=3)
    figures = {"reserved_gib": torch.cuda.max_memory_reserved() / 2**30, "step": recorder.seconds[-1]}
    return {"ratios": {}, "figures": figures}


def _generate_dialogues(rng: np.random.Generator) -> list[Dialogue]:
    """In ascending order of length."""
    pool = []
    for index in range(1000):
        persona = [_generate_text(rng, 7, 0.3) for _ in range(4 + index % 2)]
        turns = [_generate_text(rng, 11, 0.35) for _ in range(14)]
        pool.append(Dialogue(persona, turns))
    return sorted(pool, key=lambda dialogue: sum(len(text.split()) for text in dialogue.persona + dialogue.turns))


def _time_causal_model(options: Namespace, architecture: str, pool: list[Dialogue]) -> dict[str, Any]:
    dialogue_count, options.micro_batch = STEP_SIZES[architecture] if DEVICE == "cuda" else (4, 4)
    dialogues = pool[500:][:dialogue_count]
    results = [train.time_full_context(options, dialogues), train.time_context_window(options, dialogues)]
    recorder = train.create_recorder(options.model, dialogues, DEVICE, single_batch=True)
    seconds = min(recorder.time_warm_step() for _ in range(options.repeats))
    useful_flops = count_useful_flop(recorder.module.model, recorder.batches[-1]) / seconds
    peak_flops = measure_peak_flops(DEVICE)
    figures = {"useful_tflops": useful_flops / 1e12, "matmul_tflops": peak_flops / 1e12}
    results.append(Result({"ceiling": useful_flops / peak_flops}, figures))
    del recorder
    results += [_time_against_plain_loop(options, pool, *case) for case in PLAIN_LOOP_CASES[architecture]]
    torch.compiler.reset()

    module = ResponseGenerator(options.model, "given").eval()
    module.decoding = Decoding(MAX_NEW_TOKENS)
    options.only = ["decode", "beams", "audit"]
    results += evaluate.time_generation(options, module, random.Random(0).sample(pool, 1000))
    del module
    results.append(chat.time_streaming(options, pool[0].persona, pool[0].turns[0]))
    return merge_results(results)


def _write_message_log(path: Path, rng: np.random.Generator) -> str:
    """Chats of 40 turns between two of 300 users."""
    with path.open("w") as file:
        for chat_index in range(600):
            pair = rng.choice(300, 2, replace=False)
            times = chat_index * 1e4 + rng.lognormal(3, 1, 40).cumsum()
            for turn, time in enumerate(times):
                message = {"conversation": chat_index, "author": int(pair[turn % 2]), "time": time}
                print(json.dumps(message | {"text": _generate_text(rng, 15, 0.9)}), file=file)
    return str(path)


def run_benchmark(options: Namespace) -> dict[str, Any]:
    parts = options.only or ["checks", *ARCHITECTURES]
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    if "checks" in parts and subprocess.call([sys.executable, "-m", "pytest", "-q", *TEST_PATHS], stdout=sys.stderr):
        raise SystemExit("A check failed, so nothing was timed.")
    result: dict[str, Any] = {"ratios": {}, "figures": {}, "device": device_name}
    for architecture in ARCHITECTURES:
        if architecture not in parts:
            continue
        with TemporaryDirectory() as directory:
            rng = np.random.default_rng(options.seed)
            model = _save_random_model(Path(directory), architecture)
            log_path = _write_message_log(Path(directory) / "messages.jsonl", rng)
            overrides = {"device": DEVICE, "model": model, "encoder": model, "only": None, "data": log_path}
            settings = Namespace(**vars(options) | overrides)
            if architecture == "bert":
                part = pretrain.run_benchmark(settings)
            elif architecture == "qwen_7b":
                part = _measure_qlora_memory(model, _generate_dialogues(rng))
            else:
                part = _time_causal_model(settings, architecture, _generate_dialogues(rng))
        print(architecture, part, file=sys.stderr)
        for section in ("ratios", "figures"):
            result[section] |= {f"{architecture}/{label}": value for label, value in part[section].items()}
    return result
