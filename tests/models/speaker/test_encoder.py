import random
import re

import pytest
import tiny
import torch
import transformers
from torch.nn import functional

from inrole.models import EncoderSettings
from inrole.models.checkpoint import create_encoder
from inrole.models.ops import length_buckets
from inrole.models.speaker.style_features import StyleFeatureEncoder, extract_style_features

TEXTS = ["Oh, I see!! 42", "oh i SEE", "it\u2019s it's\nok", "今天天气 Ёж", "", "😀", "a"]


def extract_reference_features(text):
    shape = "\x02" + re.sub(r"[a-zа-я今天气]+", "a", re.sub("[A-ZЁ]", "A", re.sub(r"\d", "0", text))) + "\x03"
    words = re.findall(r"[今天气]|(?:(?![今天气])[\w'\u2019])+", text)
    return {
        *(("shape", shape[i : i + n]) for n in range(1, 6) for i in range(len(shape) - n + 1)),
        *(("word", word) for word in words),
        *(("lower", word.lower().replace("\u2019", "'")) for word in words),
        *(("length", (len(text) ** 2).bit_length()), ("lines", text.count("\n"))),
    }


def test_hashed_feature_overlaps_match_reference_features():
    flat = extract_style_features(TEXTS, 2**40)
    hashed = [set((flat[flat // 2**40 == i] % 2**40).tolist()) for i in range(len(TEXTS))]
    reference = [extract_reference_features(text) for text in TEXTS]
    assert [len(a & b) for a in hashed for b in hashed] == [len(a & b) for a in reference for b in reference]
    assert [set(extract_style_features([text], 2**40).tolist()) for text in TEXTS] == hashed


def test_style_feature_hashes_are_stable():
    assert int(extract_style_features(TEXTS, 4096).unique().sum()) == 1765149


def test_style_feature_encoder_matches_formula():
    torch.manual_seed(0)
    encoder = StyleFeatureEncoder(128)
    encoder.centre.data.normal_()
    encoder.log_scale.data.normal_(std=0.05)
    indicators = [torch.zeros(128).index_fill(0, extract_style_features([text], 128), 1) for text in TEXTS[:2]]
    frequencies = sum(x / (1 + x.sum()).sqrt() for x in indicators) / 2
    habits = (frequencies.sqrt() - encoder.centre) * (10 * encoder.log_scale).exp()
    [actual] = encoder(extract_style_features(TEXTS, 128), len(TEXTS), torch.tensor([[-1, 1, 0]]))
    torch.testing.assert_close(actual, (torch.eye(128) - encoder.topics @ encoder.topics.T) @ habits, atol=1e-4, rtol=0)


def compute_reference_profile(encoder, history):
    """Each reply through the network alone, then the replies that are not masked through the layers."""
    tokenizer = encoder.layout.tokenizer
    utterance_encoder = encoder.utterances
    history = history[-encoder.settings.history :]
    kept = [i - len(history) for i, text in enumerate(history) if text is not None]
    ids = [torch.tensor([tokenizer.encode(history[i])]) for i in kept]
    vectors = torch.cat(
        [
            (
                utterance_encoder.network(row)[0] if utterance_encoder.contextual else utterance_encoder.network(row)
            ).mean(1)
            for row in ids
        ]
    )
    if encoder.history.positions is not None:
        vectors = vectors + encoder.history.positions[kept]
    for layer in encoder.history.layers:
        vectors = layer(vectors[None])[0]
    return functional.normalize(vectors.mean(0), dim=0)


@pytest.mark.parametrize("ablation", [{}, {"contextual": False}, {"history_layers": 0}])
def test_batched_profiles_match_per_history_reference(settings, ablation, monkeypatch):
    monkeypatch.setattr(length_buckets, "CPU_BUCKET_TOKEN_LIMITS", (16, 40))
    rng = random.Random(0)
    encoder = create_encoder(settings(habits=0, **ablation), dropout=0.0).train()
    texts = [tiny.generate_sentence(rng, 20) for _ in range(12)]
    histories = [texts[:6], texts[1:7], [texts[0], None, texts[2]], texts, texts[:1]]
    batch = encoder.layout(histories)
    assert batch.texts == len({*texts}) and len(length_buckets.compute_bucket_sizes(batch.lengths)) > 2
    actual = encoder(batch)[1]
    expected = torch.stack([compute_reference_profile(encoder, history) for history in histories])
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    tiny.assert_same_gradients(
        *(tiny.compute_gradients(encoder, (side * direction).sum()) for side in (actual, expected))
    )


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "electra", "t5"])
def test_utterance_vector_is_mean_of_hidden_states(tmp_path, backbone, kind):
    directory = backbone("t5") if kind == "t5" else tiny.save_encoder(tmp_path / kind, kind)
    encoder = create_encoder(EncoderSettings(directory, habits=0))
    network = transformers.AutoModel.from_pretrained(directory)
    network = network.get_encoder() if kind == "t5" else network
    texts = ["i like tea and rain", "no"]
    states = [network(torch.tensor([encoder.layout.tokenizer.encode(text)]))[0].mean(1) for text in texts]
    torch.testing.assert_close(encoder.utterance_vectors(texts), functional.normalize(torch.cat(states)))


def test_hub_kernels_are_disabled(settings, load):
    assert not load("llama").network.use_kernels and not create_encoder(settings()).utterances.network.use_kernels


def test_vector_methods_handle_empty_and_invalid_input(settings):
    encoder = create_encoder(settings()).train()
    profiles = encoder.profile_vectors([["Yes."], [], ["no", "Yes."]])
    torch.testing.assert_close(profiles.norm(dim=1), torch.tensor([1.0, 0, 1]))
    torch.testing.assert_close(profiles[:1], encoder.profile_vectors([["Yes."]]))
    assert encoder.training and not encoder.profile_vectors([[]]).any()
    assert encoder.utterance_vectors([]).shape == encoder.profile_vectors([]).shape == (0, 16 + 64)
    with pytest.raises(TypeError, match="each history must be a list"):
        encoder.profile_vectors(["a history is a list"])


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta", "electra"])
def test_padded_batch_matches_unpadded_texts(tmp_path, kind):
    directory = tiny.save_encoder(tmp_path / kind, kind)
    encoder = create_encoder(EncoderSettings(directory, history_layers=0, habits=0))
    network = transformers.AutoModel.from_pretrained(directory)
    unpadded_vectors = [network(torch.tensor([encoder.layout.tokenizer.encode(text)]))[0].mean(1) for text in TEXTS]
    torch.testing.assert_close(
        encoder.utterance_vectors(TEXTS), functional.normalize(torch.cat(unpadded_vectors)), atol=1e-5, rtol=0
    )
