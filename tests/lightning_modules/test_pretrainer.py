import shutil

import pytest
import tiny
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from inrole import Chatbot
from inrole.callbacks import UserMatching, VectorWriter
from inrole.datamodules import ContrastiveDataModule
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.losses import InfoNCE, PairLoss
from inrole.metrics import match_ranks
from inrole.models import EncoderSettings

TASKS = ["response", "sequence", "user", "sample"]


class Distance(PairLoss):
    def forward(self, anchors, positives, labels):
        return (anchors - positives).square().sum(1)


def create_datamodule(**options):
    return ContrastiveDataModule(tiny.generate_messages(chats=40, people=9), **{"batch_users": 9} | options)


def test_pretraining_improves_user_matching(settings):
    torch.manual_seed(0)
    module = ProfilePretrainer(settings(habits=0), dropout=0.0, lr=3e-3, backbone_lr=1e-2)
    trainer = tiny.create_trainer(max_steps=80, callbacks=[UserMatching()], check_val_every_n_epoch=100)
    [before] = trainer.test(module, create_datamodule(), verbose=False)
    trainer.fit(module, create_datamodule())
    [after] = trainer.test(module, create_datamodule(), verbose=False)
    assert before["test/recall_at_1"] < 0.7 < after["test/recall_at_1"] <= after["test/mrr"]
    assert after["test/users"] == 9


def test_match_ranks_uses_cosine_and_ranks_ties_last():
    gallery = torch.tensor([[5.0, 0], [0, 1], [0, 2]])
    assert match_ranks(torch.tensor([[1.0, 0], [0, 1], [1, 0]]), gallery).tolist() == [1, 2, 3]


def test_loss_is_the_weighted_sum_of_logged_tasks(settings):
    losses = {"response": InfoNCE(0.5), "sequence": InfoNCE(2.0), "user": InfoNCE(), "sample": Distance(3.0)}
    trainer = tiny.create_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(ProfilePretrainer(settings(), losses=losses), create_datamodule())
    logged = trainer.callback_metrics
    assert float(logged["train/loss"]) == pytest.approx(
        sum(v.weight * float(logged[f"train/{k}"]) for k, v in losses.items())
    )
    assert all(0 <= logged[f"train/{task}_accuracy"] <= 1 for task in TASKS)


def test_resume_is_exact_and_checkpoint_is_self_contained(bert, tmp_path):
    encoder_directory = shutil.copytree(bert, tmp_path / "bert")

    def fit_module(path=None, **options):
        torch.manual_seed(0)
        losses = {task: InfoNCE(learn_temperature=True) for task in TASKS}
        module = ProfilePretrainer(EncoderSettings(str(encoder_directory), history=6, habits=32), losses=losses)
        checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
        tiny.create_trainer(max_steps=8, enable_checkpointing=True, callbacks=[checkpoint_callback]).fit(
            module, create_datamodule(**options), ckpt_path=path
        )
        return module

    uninterrupted = fit_module()
    torch.testing.assert_close(
        fit_module(tmp_path / "step=2.ckpt", num_workers=1).state_dict(), uninterrupted.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(ValueError, match="batch size differs"):
        fit_module(tmp_path / "step=2.ckpt", batch_users=5)
    shutil.rmtree(encoder_directory)
    loaded = ProfilePretrainer.load_from_checkpoint(tmp_path / "step=8.ckpt")
    torch.testing.assert_close(loaded.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*(m.encoder.profile_vectors([["i sing", "no"]]) for m in (loaded, uninterrupted)))
    for load, message in ((Chatbot.load, "writes no replies"), (ResponseGenerator.load_from_checkpoint, "other stage")):
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "step=8.ckpt")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"losses": {"nll": InfoNCE()}}, "no task 'nll'"), ({"skip": ["sample"]}, "leaves no task")],
)
def test_invalid_tasks_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ProfilePretrainer(**options)


@pytest.mark.parametrize("symmetric", [False, True])
def test_negatives_are_other_users_without_the_mask(settings, symmetric):
    loss = InfoNCE(temperature=1, symmetric=symmetric, mask=False)
    module = ProfilePretrainer(settings(), losses={"user": loss}, dropout=0.0)
    datamodule = ContrastiveDataModule(tiny.generate_messages(chats=40, people=12), batch_users=10, pairs_per_user=1)
    batch = next(iter(datamodule.loader("train", module.encoder.layout, ["user"])))
    sides = module.encoder(batch.histories)[1][batch.pairs["user"].sides]
    users = batch.pairs["user"].labels[:, :2].tolist()
    assert len({user for pair in users for user in pair}) < 2 * len(users)

    def compute_equation_2(index, anchor_side):
        other_side = 1 - anchor_side
        negatives = [sides[other_side, j] for j, pair in enumerate(users) if pair[other_side] not in users[index]]
        scores = torch.cosine_similarity(sides[anchor_side, index], torch.stack([sides[other_side, index], *negatives]))
        return -(scores[0].exp() / scores.exp().sum()).log()

    anchor_sides = (0, 1) if symmetric else (0,)
    expected = torch.stack([sum(compute_equation_2(i, side) for side in anchor_sides) for i in range(len(users))])
    torch.testing.assert_close(module.compute_task_losses(batch)["user"][0], expected / len(anchor_sides))


def test_failed_predict_leaves_no_partial_vector_file():
    class FailAfterBatch(Callback):
        def on_predict_batch_end(self, *args, **kwargs):
            assert list(writer.directory.rglob("*.parquet"))
            raise RuntimeError("interrupted")

    writer = VectorWriter()
    with pytest.raises(RuntimeError, match="interrupted"):
        tiny.create_trainer(callbacks=[writer, FailAfterBatch()]).predict(ProfilePretrainer(), create_datamodule())
    assert not list(writer.directory.iterdir())
