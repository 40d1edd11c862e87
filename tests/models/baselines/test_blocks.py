"""The baselines' formulas, against torch or a slow reference implementation."""

import itertools
import math

import pytest
import torch
from torch import distributions, nn

from inrole.models.baselines import attention, copying, latent, memory, recurrent
from inrole.models.scratch.network import TiedEmbedding


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_text_encoder_matches_packed_bidirectional_lstm():
    encoder = recurrent.TextEncoder(8)
    words = TiedEmbedding(20, 8).eval()
    reference = nn.LSTM(8, 4, bidirectional=True)
    backwards = {f"{name}_reverse": value for name, value in encoder.backwards.state_dict().items()}
    reference.load_state_dict(encoder.forwards.state_dict() | backwards)
    texts = [torch.randint(20, (int(length),)) for length in torch.randint(1, 40, (50,))]
    tokens = nn.utils.rnn.pad_sequence(texts, True, -1)
    packed, (last, _) = reference(nn.utils.rnn.pack_sequence([words(text) for text in texts], False))
    expected = nn.utils.rnn.pad_packed_sequence(packed, True)[0], torch.cat([*last], 1)
    states, vectors = encoder(words(tokens), tokens >= 0)
    actual = states * (tokens >= 0)[..., None], vectors
    torch.testing.assert_close((*actual, encoder.encode_texts(words, tokens)), (*expected, expected[1]))
    gradients = [torch.autograd.grad(a.square().sum() + b.sum(), words.weight) for a, b in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_read_memory_matches_sdpa_and_is_zero_for_empty_memory():
    queries = torch.randn(3, 2, 8)
    keys = torch.randn(3, 5, 8)
    padding_mask = torch.arange(5) < torch.tensor([[5], [2], [0]])
    expected = nn.functional.scaled_dot_product_attention(queries, keys, keys, padding_mask[:, None])
    torch.testing.assert_close(attention.read_memory(queries, keys, padding_mask), expected)
    assert not expected[2].any()


def test_transformer_layer_matches_torch_decoder_layer():
    layer = attention.TransformerLayer(8, 2, decoder=True).eval()
    reference = nn.TransformerDecoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
    for attention_module, other in ((layer.own, reference.self_attn), (layer.cross, reference.multihead_attn)):
        other.in_proj_weight.data = torch.cat([attention_module.query.weight, attention_module.pairs.weight])
        other.in_proj_bias.data = torch.cat([attention_module.query.bias, attention_module.pairs.bias])
        other.out_proj = attention_module.out
    reference.linear1, reference.linear2 = layer.mlp[::2]
    states = torch.randn(2, 4, 8)
    context = torch.randn(2, 3, 8)
    padding_mask = torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    expected = reference(states, context, torch.ones(4, 4).triu(1).bool(), memory_key_padding_mask=~padding_mask)
    torch.testing.assert_close(
        layer.decode(states, torch.empty(2, 0, 16), layer.cross.pairs(context), padding_mask)[0], expected
    )


def to_normal_distribution(gaussian):
    mean, log_variance = gaussian.chunk(2, -1)
    return distributions.Normal(mean, log_variance.exp().sqrt())


def test_gaussian_kl_and_sampling_match_torch_distributions():
    first = torch.randn(5, 6)
    second = torch.randn(5, 6)
    noise = torch.rand(5, 3)
    expected = distributions.kl_divergence(to_normal_distribution(first), to_normal_distribution(second)).sum(1)
    torch.testing.assert_close(latent.gaussian_kl(first, second), expected)
    torch.testing.assert_close(
        latent.sample_gaussian(first, noise), to_normal_distribution(first).icdf(noise), atol=1e-4, rtol=1e-4
    )


def test_mixture_samples_components_by_weight():
    mixture = latent.Mixture(4, 1, 3)
    nn.init.zeros_(mixture.layers[2].weight)
    mixture.layers[2].bias.data = torch.tensor([[math.log(p), i, -20] for i, p in enumerate([0.2, 0.5, 0.3])]).flatten()
    samples = mixture(torch.zeros(20_000, 4), torch.rand(20_000, 4))
    assert (samples.round().long().flatten().bincount() / 20_000).tolist() == pytest.approx([0.2, 0.5, 0.3], abs=0.02)
    assert torch.autograd.grad(samples.mean(), mixture.layers[2].bias)[0][6] > 0


def test_mmd_matches_unbiased_estimator():
    x = torch.randn(6, 3)
    y = torch.randn(6, 3) + 1

    def compute_kernel(a, b):
        return 2 / (2 + math.dist(a, b) ** 2)

    pairs = itertools.permutations(range(6), 2)
    expected = (
        sum(
            compute_kernel(x[i], x[j])
            + compute_kernel(y[i], y[j])
            - compute_kernel(x[i], y[j])
            - compute_kernel(x[j], y[i])
            for i, j in pairs
        )
        / 30
    )
    assert float(latent.mmd(x, y, 2).mean()) == pytest.approx(expected, rel=1e-4)
    assert latent.mmd(x[:1], y[:1], 2).tolist() == [0]


def test_copy_distribution_sums_attention_by_token():
    logits = torch.randn(2, 1, 6)
    gate = torch.randn(2, 1, 2)
    sources = torch.tensor([[4, 1, 4, -1], [-1] * 4])
    weights = torch.tensor([[[0.5, 0.3, 0.2, 0]], [[0.0] * 4]])
    actual = copying.mix_copy_distribution(logits, gate, weights, sources).exp()
    (generates, copies) = gate[0, 0].softmax(0)
    expected = generates * logits[0, 0].softmax(0) + copies * torch.tensor([0, 0.3, 0, 0, 0.7, 0])
    torch.testing.assert_close(actual[:, 0], torch.stack([expected, logits[1, 0].softmax(0)]))


def test_partition_mixture_matches_two_softmaxes():
    logits = torch.randn(2, 1, 6)
    gate = torch.randn(2, 1, 2)
    is_persona_token = copying.to_multi_hot(torch.tensor([[4, 1, 4, -1], [-1] * 4]), 6)
    assert is_persona_token.nonzero().tolist() == [[0, 1], [0, 4]]
    parts = torch.stack(
        [
            logits[0, 0].masked_fill(hidden, -torch.inf).softmax(0)
            for hidden in (is_persona_token[0], ~is_persona_token[0])
        ]
    )
    expected = torch.stack([gate[0, 0].softmax(0) @ parts, logits[1, 0].softmax(0)])
    torch.testing.assert_close(
        copying.mix_vocabulary_partitions(logits, gate, is_persona_token).softmax(2)[:, 0], expected
    )


def test_embed_bags_weights_tokens_by_rarity():
    words = TiedEmbedding(300, 4)
    tokens = [5, 299, 5]
    expected = sum(2 * words.weight[t] / (1 + math.log(1 + 1e6 / (t + 1) ** 1.07)) for t in tokens)
    torch.testing.assert_close(memory.embed_bags(words, torch.tensor([[*tokens, -1]]))[0], expected)
