# Baseline: VHRED, with the speaker's history as its context.
model:
  init_args:
    network: VHRED
    context_turns: 1
    lr: 5.0e-3
data:
  class_path: inrole.datamodules.HistoryDataModule
  init_args: {source: chitchat, max_replies: {valid: 1000}, batch_tokens: null, batch_replies: 64}
trainer: {max_epochs: 1, gradient_clip_val: 1.0}
