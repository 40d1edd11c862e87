"""Losses over replies, against one row for each alternative through the network's own forward pass."""

import copy
from dataclasses import replace
from itertools import pairwise

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.datamodules import HistoryDataModule, PersonaDataModule
from inrole.lightning_modules import ResponseGenerator
from inrole.lightning_modules.objective import compute_losses
from inrole.losses import DPO, ConsistencyKL, Ranking, ReplyLoss, ReplyNLL, Unlikelihood
from inrole.losses.replies import find_repeated_ngrams
from inrole.models import Lora, baselines
from inrole.models.ranking_head import RankingHead

DIALOGUES = [
    replace(dialogue, candidates=[[f"no {turn}", f"a red cat {turn} ."][: turn % 3] for turn in range(1, 5)])
    for dialogue in tiny.generate_dialogues(3, turns=(4, 8))
]
RECORDS = list(map(tiny.to_record, DIALOGUES))


def create_data(records=RECORDS, **settings):
    return PersonaDataModule(records, val_fraction=0, test_fraction=0, **settings)


def load_batch(module, data):
    model = module.model
    loader = data.loader(
        "train", model.layout, model.tokenizer, module.needs_second_order, alternatives=module.alternative_counts
    )
    [batch] = loader
    return batch


def list_alternatives(batch, kind):
    """For each true reply, the targets of its alternatives of `kind`."""
    alternatives = batch.training.alternatives[kind]
    labels = alternatives.labels
    return [
        [labels.targets[labels.reply_indices == index].tolist() for index in indices if index >= 0]
        for indices in alternatives.indices.tolist()
    ]


def run_plain_row(model, dialogue, turn, targets):
    """The log-probability of each target, and the hidden states that predict them."""
    prompt = tiny.build_reference_prompt(model, dialogue, turn)
    if model.layout.encoder_decoder:
        decoder_ids = torch.tensor([[*model.layout.template.decoder_start, *targets]])
        output = model.network(torch.tensor([prompt]), decoder_input_ids=decoder_ids, output_hidden_states=True)
        states = output.decoder_hidden_states[-1]
    else:
        output = model.network(torch.tensor([prompt + targets]), output_hidden_states=True)
        states = output.hidden_states[-1]
    columns = slice(-len(targets) - 1, -1)
    return output.logits[0, columns].log_softmax(-1)[range(len(targets)), targets], states[0, columns]


def compute_plain_total(module, initial_model, data, batch):
    model = module.model
    replies = [(data.splits["train"][row.dialogue], reply) for row in batch.rows for reply in row.replies]
    kinds = [list_alternatives(batch, kind) for kind in ("distractors", "same_speaker", "rejected", "repeated")]
    total = 0
    for (dialogue, reply), distractors, own_replies, rejected, repeated in zip(replies, *kinds, strict=True):
        if model.ranking_head:
            scores = []
            for targets in (reply.targets, *distractors, *own_replies):
                _, states = run_plain_row(model, dialogue, reply.turn, targets)
                mean_weight, last_weight = model.ranking_head.weight.view(2, -1)
                scores.append(20 * (states.tanh().mean(0) @ mean_weight + states[-1].tanh() @ last_weight))
            total += 2 * torch.nn.functional.cross_entropy(torch.stack(scores), torch.tensor(0))
        for targets in rejected:
            rewards = [
                run_plain_row(model, dialogue, reply.turn, ids)[0].sum()
                - run_plain_row(initial_model, dialogue, reply.turn, ids)[0].sum().detach()
                for ids in (reply.targets, targets)
            ]
            total += -torch.sigmoid(0.3 * (rewards[0] - rewards[1])).log()
        for targets in repeated:
            log_probs, _ = run_plain_row(model, dialogue, reply.turn, targets)
            bigrams = list(pairwise(targets))
            repeats = [index + 1 for index, bigram in enumerate(bigrams) if bigram in bigrams[:index]]
            total += -50 * (1 - log_probs[repeats].exp()).log().sum()
    return total


@pytest.mark.parametrize(
    ("kind", "context_turns"), [("gpt2", None), ("llama", 3), ("qwen3", None), ("bart", 1), ("bloom", None)]
)
def test_gradients_match_one_row_for_each_alternative(backbone, kind, context_turns):
    has_head = kind != "bloom"
    losses = {
        "ranking": Ranking(2.0, distractors=2, same_speaker=1) if has_head else ZeroLoss(),
        "dpo": DPO(beta=0.3),
        "unlikelihood": Unlikelihood(50.0, ngram_size=2),
    }
    module = ResponseGenerator(backbone(kind), "given", context_turns, losses=losses, dropout=0.0)
    initial_model = copy.deepcopy(module.model)
    with torch.no_grad():
        for weight in module.model.parameters():
            weight.mul_(1.05)
    data = create_data()
    batch = load_batch(module, data)
    total = compute_losses(module.model, batch, list(losses.values()), reference=module.reference).reply_total
    expected = compute_plain_total(module, initial_model, data, batch)
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=0)
    tiny.assert_same_gradients(tiny.compute_gradients(module, total), tiny.compute_gradients(module, expected))


class ZeroLoss(ReplyLoss):
    def __init__(self, needs=("log_probs",)):
        super().__init__(alternatives={"distractors": 2, "same_speaker": 1})
        self.needs = needs

    def forward(self, mask, log_probs):
        return 0 * log_probs.sum(1)


@pytest.mark.parametrize(("kind", "order"), [("gpt2", "set"), ("gpt2", "given"), ("bart", "set")])
def test_alternatives_do_not_change_the_token_losses(backbone, kind, order):
    losses = {"nll": ReplyNLL()} | ({"kl": ConsistencyKL()} if order == "given" else {})
    module = ResponseGenerator(backbone(kind), order, losses=losses | {"ranking": Ranking()}, dropout=0.0)
    batch = load_batch(module, create_data())
    sums = compute_losses(module.model, batch, list(module.losses.values()))
    plain_batch = tiny.build_batch(module.model, DIALOGUES)
    assert batch.reply_count == plain_batch.reply_count
    torch.testing.assert_close(sums.token_sums[0], -module.model.log_probs(plain_batch).sum())
    assert (sums.token_sums > 0).all()


def test_negatives_come_from_the_right_training_replies(backbone):
    module = ResponseGenerator(backbone(), losses={"ranking": Ranking(distractors=2, same_speaker=2)})
    model = module.model
    data = HistoryDataModule(tiny.generate_messages(), val_fraction=0.2, test_fraction=0.2, mask_private=False)
    training_replies = data.get_reply_indices("train")
    authors = dict(zip(data.turns.get_texts(training_replies), data.turns.author[training_replies], strict=True))
    batch = next(iter(data.loader("train", model, alternatives=module.alternative_counts)))
    users = batch.users[batch.labels.prompt_end_indices[:, 0]].tolist()
    true_targets = [reply.targets for row in batch.rows for reply in row.replies]
    for kind in ("distractors", "same_speaker"):
        for user, targets, alternatives in zip(users, true_targets, list_alternatives(batch, kind), strict=True):
            assert alternatives and targets not in alternatives
            assert {authors[model.decode_tokens(ids)] == user for ids in alternatives} == {kind == "same_speaker"}


def test_a_step_of_the_ranking_head_does_not_grow_with_the_width_or_the_states(backbone):
    labels = tiny.build_batch(ResponseGenerator(backbone()).model, DIALOGUES).labels

    def compute_score_change(width, magnitude):
        head = RankingHead(width)
        states = torch.full((len(labels.targets), width), magnitude)
        scores = head(states, labels)
        scores.sum().backward()
        torch.optim.Adam(head.parameters(), lr=1e-4).step()
        return head(states, labels) - scores

    expected = compute_score_change(768, 10.0)
    assert (expected < 0).all()
    torch.testing.assert_close(compute_score_change(4096, 10.0), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(compute_score_change(768, 1000.0), expected, rtol=1e-3, atol=0)


def test_repeated_ngrams_match_a_loop():
    token_ids = torch.randint(3, (20, 12), generator=torch.Generator().manual_seed(0))
    token_ids[::2, 8:] = -1
    for size in (1, 2, 3):
        for ids, actual in zip(token_ids.tolist(), find_repeated_ngrams(token_ids, size).tolist(), strict=True):
            ngrams = [tuple(ids[max(0, end - size) : end]) for end in range(1, 13)]
            assert actual == [ngram in ngrams[:index] and ngram[-1] >= 0 for index, ngram in enumerate(ngrams)]


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
def test_dpo_prefers_the_chosen_reply_and_resumes_with_its_reference(backbone, lora):
    records = [{"persona": [], "turns": [f"what {i} ?", "tea"], "candidates": [["tea", "rain"]]} for i in range(4)]

    def fit(module, steps, **options):
        trainer = tiny.create_trainer(max_steps=steps)
        trainer.fit(module, create_data(records, batch_replies=2), **options)
        return trainer

    def create_module():
        torch.manual_seed(0)
        return ResponseGenerator(backbone(), losses={"dpo": DPO()}, lora=lora, lr=1e-2, dropout=0.0, decay=False)

    def compute_margin(module):
        bot = Chatbot(module.model)
        return bot.log_prob("tea", ["what 0 ?"]) - bot.log_prob("rain", ["what 0 ?"])

    uninterrupted = create_module()
    initial_margin = compute_margin(uninterrupted)
    fit(uninterrupted, 4)
    assert compute_margin(uninterrupted) > initial_margin + 0.1
    fit(create_module(), 2).save_checkpoint("half.ckpt")
    resumed = ResponseGenerator.load_from_checkpoint("half.ckpt")
    fit(resumed, 4, ckpt_path="half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())
    assert ResponseGenerator.load_from_checkpoint("half.ckpt", losses=None).reference is None


def test_an_optional_loss_is_left_out_where_contexts_are_not_shared(backbone):
    for kind, expected in (("gpt2", ["nll", "ranking"]), ("bloom", ["nll"])):
        module = ResponseGenerator(backbone(kind), losses={"nll": ReplyNLL(), "ranking": Ranking(optional=True)})
        assert list(module.losses) == list(module.hparams["losses"]) == expected


def test_unusable_reply_losses_are_rejected(backbone, monkeypatch):
    with pytest.raises(ValueError, match=r"'logits', which is not in .*'scores'"):
        ResponseGenerator(backbone(), losses={"own": ZeroLoss(("logits",))})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="not known to provide"):
        patch.setattr("inrole.models.hf.architectures.apply_logit_scale", lambda _, states: 2 * states)
        ResponseGenerator(backbone("bloom"), losses={"ranking": Ranking()})
    with pytest.raises(ValueError, match="needs a Hugging Face model"):
        ResponseGenerator(network=baselines.Seq2Seq(), losses={"ranking": Ranking()})
    with pytest.raises(ValueError, match="needs rejected replies"):
        load_batch(ResponseGenerator(backbone(), losses={"dpo": DPO()}), create_data(tiny.generate_dialogues(2)))
    with pytest.raises(ValueError, match="at least one alternative"):
        Ranking(distractors=0)
