"""GGUF exports, run by `llama-server` and `ollama`. The tests that need either are skipped if it is not on the path."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gguf
import httpx2
import pytest
import tiny
import torch
import transformers
from export_bases import YARN, get_rope_overrides, save_sentencepiece_model
from ports import find_free_port
from servers import build_messages
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from inrole import Chatbot
from inrole.cli import main
from inrole.export import export
from inrole.models.checkpoint import load_pretrained
from inrole.models.hf import gguf_vocabulary
from inrole.models.speaker.identity import Identity

PERSONA = ["you sing .", 'a "red" cat """', "FROM {{ .x }} \\ \u200d 茶"]
TEXT = "I'LL pay 12345.67 for\ttea,  you're\n\n  old!!\n茶 😀 don't"
DIALOGUES = [*tiny.generate_dialogues(4, seed=4, turns=(1, 7)), tiny.Dialogue([], [TEXT])]
ASCII = "root ::= [a-z]"  # llama-server reports no probabilities with a token that is an incomplete character


def split_with(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


def create_tokenizer(pre_tokenizer, ignore_merges=False):
    """A tokenizer with merges that cross the boundaries at which other pre-tokenizers split `TEXT`."""
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizer
    core.decoder = decoders.ByteLevel()
    special_tokens = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([TEXT, " ".join(tiny.WORDS)], trainer)
    return transformers.TokenizersBackend(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=tiny.CHATML
    )


def save_base(name):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    match name:
        case "gpt2":
            tiny.save_model("base", "gpt2")
        case "llama3":
            tokenizer = create_tokenizer(split_with(gguf_vocabulary._LLAMA_3_PATTERN), ignore_merges=True)
            tiny.save_model("base", "llama", tokenizer=tokenizer, **get_rope_overrides("llama"))
        case "smollm":
            tokenizer = create_tokenizer(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level]))
            rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
            tiny.save_model("base", "llama", tokenizer=tokenizer, tie_word_embeddings=True, rope_parameters=rope)
        case "qwen2":
            tokenizer = create_tokenizer(split_with(gguf_vocabulary._QWEN_2_PATTERN))
            tiny.save_model("base", "qwen2", tokenizer=tokenizer, **get_rope_overrides("qwen2"))
        case "qwen3":
            tiny.save_model("base", "qwen3", tiny.REWRITING, head_dim=16)
        case "mistral":
            save_sentencepiece_model("base", "mistral")


def load_bot(name, **layout):
    """A model whose biases and norms are random too, so that a misplaced one shows."""
    save_base(name)
    model = load_pretrained("base", **{"persona_order": "given"} | layout).eval()
    if name == "qwen3":  # as a stock chat model
        model.layout = replace(model.layout, persona_ends_in_newline=False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return Chatbot(model)


def build_prompt_batch(bot, dialogue, default_persona=()):
    turns = [*([] if len(dialogue.turns) % 2 else [""]), *dialogue.turns, ""]
    prompt = tiny.Dialogue(dialogue.persona or list(default_persona), turns)
    return tiny.build_batch(bot.model, [prompt], last_turn_only=True)


def find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the path")


@contextmanager
def run_server(command, port, ready_path, environment=None):
    """Yield a client of the server that `command` starts."""
    with (
        Path("server.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while not is_ready(client, ready_path):
                assert process.poll() is None, Path("server.log").read_text()[-3000:]
                time.sleep(0.02)
            yield client
        finally:
            process.terminate()


def is_ready(client, path):
    try:
        return client.get(path).is_success
    except httpx2.TransportError:
        return False


def post_json(client, path, **body):
    response = client.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt2", {"persona_order": "sorted"}),
        ("llama3", {}),
        ("smollm", {"context_turns": 2}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("mistral", {}),
    ],
)
def test_llama_cpp_gives_our_prompts_and_log_probs(name, layout):
    port = find_free_port()
    command = [find_program("llama-server"), "--model", "out/model.gguf", "--port", str(port), "--threads", "1"]
    command += ["--ctx-size", "512", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    bot = load_bot(name, **layout)
    export(bot, "out", persona=PERSONA, gguf_type="f32")
    with run_server(command, port, "/health") as client:
        for dialogue in DIALOGUES:
            prefill_output = bot.model.prefill(build_prompt_batch(bot, dialogue, PERSONA))
            prompt = post_json(client, "/apply-template", messages=build_messages(dialogue))["prompt"]
            token_ids = post_json(client, "/tokenize", content=prompt, add_special=True)["tokens"]
            assert token_ids == prefill_output.batch.inputs.input_ids[0].tolist()

            completion = post_json(client, "/completion", prompt=token_ids, n_predict=1, n_probs=5, grammar=ASCII)
            top_tokens = completion["completion_probabilities"][0]["top_logprobs"]
            log_probs = bot.model.head.logits(prefill_output.first_states)[0].log_softmax(-1)
            expected = [float(log_probs[token["id"]]) for token in top_tokens]
            assert [token["logprob"] for token in top_tokens] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(("name", "layout"), [("gpt2", {"persona_order": "sorted", "context_turns": 2}), ("qwen3", {})])
def test_ollama_gives_our_prompts(name, layout, tmp_path):
    ollama = find_program("ollama")
    port = find_free_port()
    environment = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(tmp_path / "models")
    bot = load_bot(name, **layout)
    export(bot, "out", persona=PERSONA, gguf_type="q8_0")
    with run_server([ollama, "serve"], port, "/api/tags", environment) as client:
        subprocess.run([ollama, "create", "bot", "--file", "out/Modelfile"], env=environment, check=True)
        for dialogue in DIALOGUES:
            dialogue = tiny.Dialogue(sorted(dialogue.persona), dialogue.turns)
            request = {"model": "bot", "messages": build_messages(dialogue), "stream": False}
            response = post_json(client, "/api/chat", **request, _debug_render_only=True)
            token_ids = build_prompt_batch(bot, dialogue, PERSONA).inputs.input_ids[0]
            assert response["_debug_info"]["rendered_template"] == bot.model.tokenizer.decode(token_ids)


def test_the_command_writes_8_bit_matrices_by_default(capsys):
    bot = load_bot("qwen3")
    bot.save("saved")
    main(["export", "saved", "--out", "My Bot", "--gguf", "--persona", "mail a@example.com"])
    assert "ollama create my-bot --file 'My Bot/Modelfile'" in capsys.readouterr().out
    assert sorted(path.name for path in Path("My Bot").iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    assert not any(b"a@example.com" in path.read_bytes() for path in Path("My Bot").iterdir())
    assert 'PARAMETER stop "<|im_end|>"' in Path("My Bot/Modelfile").read_text()

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("My Bot/model.gguf").tensors}
    names = ("blk.0.ffn_up.weight", "blk.0.ffn_down.weight", "output_norm.weight")  # rows of 32, 48 and a vector
    assert [tensors[name].tensor_type.name for name in names] == ["Q8_0", "F16", "F32"]
    restored = gguf.dequantize(tensors[names[0]].data, gguf.GGMLQuantizationType.Q8_0)
    weight = bot.model.network.model.layers[0].mlp.up_proj.weight.detach()
    torch.testing.assert_close(torch.from_numpy(restored), weight, rtol=0, atol=float(weight.abs().max()) / 200)


@pytest.mark.parametrize(
    ("kind", "overrides", "layout", "message"),
    [
        ("llama", {}, {"persona_order": "set"}, "persona_order sorted, or export without --gguf"),
        ("phi3", {}, {}, "this model is a phi3"),
        ("bart", {}, {}, "this model is a bart"),
        ("llama", {"hidden_act": "relu"}, {}, "hidden_act='silu', but this model has 'relu'"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}, {}, "rope_parameters"),
        ("llama", {"tokenizer": create_tokenizer(split_with(r"\s+|\S+"))}, {}, "pre-tokenizers"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_rejected(kind, overrides, layout, message):
    model = load_pretrained(tiny.save_model("base", kind, **overrides), **{"persona_order": "given"} | layout)
    with pytest.raises(ValueError, match=message):
        export(Chatbot(model), "out", gguf_type="f32")
    assert not Path("out").exists()


def test_an_export_names_the_parts_that_it_cannot_hold(load):
    model = load(persona_order="given")
    model.add_ranking_head()
    model.add_ngram_cache(8)
    bot = Chatbot(model, Identity(pool=["the old dog"]))
    statements = export(bot, "out", gguf_type="f32")
    assert "cannot hold the model's ranking head or n-gram cache" in statements[0]
    assert statements[0] in Path("out/README.md").read_text()
    assert statements[-1] == "No message and no persona is stored as text."
    with pytest.raises(ValueError, match="--gguf cannot hold a history"):
        export(bot, "other", history=["no"], gguf_type="f32")


def test_conflicting_options_are_rejected(load, capsys):
    bot = Chatbot(load(persona_order="given"))
    with pytest.raises(ValueError, match="one format, got plain and gguf"):
        export(bot, "out", as_plain=True, gguf_type="f32")
    with pytest.raises(ValueError, match="gguf_type must be one of"):
        export(bot, "out", gguf_type="q4")
    with pytest.raises(SystemExit):
        main(["export", "saved", "--out", "out", "--gguf-type", "f32"])
    assert "needs --gguf" in capsys.readouterr().err
