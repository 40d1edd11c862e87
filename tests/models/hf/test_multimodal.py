"""Multimodal models are loaded as their language model."""

from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import FLAGS

from inrole import Chatbot
from inrole.cli import lightning_cli
from inrole.models.checkpoint import load_pretrained

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_SETTINGS = {
    "gemma3": {},
    "gemma4": {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    "mistral3": {"model_type": "mistral"},
    "llama4": {"intermediate_size_mlp": 48, "num_local_experts": 2},
    "qwen3_5": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256},
}
VISION_SETTINGS = {
    "mistral3": {"model_type": "pixtral", **SIZES},
    "llama4": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32, **SIZES},
    "qwen3_5": {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32},
}


def save_multimodal_model(kind):
    tokenizer = tiny.create_tokenizer(tiny.CHATML)
    text_config = SIZES | {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.3,
    }
    text_config |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2} | TEXT_SETTINGS[kind]
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config, vision_config=VISION_SETTINGS.get(kind, SIZES)
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    network.save_pretrained(kind)
    tokenizer.save_pretrained(kind)
    return network


@pytest.mark.parametrize("kind", TEXT_SETTINGS)
def test_text_model_matches_multimodal_logits_and_trains_with_lora(kind):
    multimodal = save_multimodal_model(kind)
    ids = torch.arange(10, 30)[None]
    model = load_pretrained(kind)
    torch.testing.assert_close(model.network(input_ids=ids).logits, multimodal(input_ids=ids).logits, atol=1e-4, rtol=0)
    assert not any("vision" in name or "visual" in name for name in model.state_dict())

    source = tiny.write_messages(Path("log.jsonl"), tiny.generate_messages(length=(20, 30)))
    flags = ["--data.source", source, "--data.me", "p0", "--model.backbone", kind, "--decoding.max_new_tokens", "2"]
    cli = lightning_cli.run_lightning_cli(
        ["fit", "--config", "me", *flags, *FLAGS, "--trainer.val_check_interval", "1.0"]
    )
    trained_log_prob = Chatbot(cli.model.model).log_prob("yes", ["what ?"])
    assert Chatbot.load("runs/version_0/checkpoints/best.ckpt").log_prob("yes", ["what ?"]) == pytest.approx(
        trained_log_prob, abs=1e-3
    )
    assert trained_log_prob != pytest.approx(Chatbot(model).log_prob("yes", ["what ?"]), abs=1e-3)
