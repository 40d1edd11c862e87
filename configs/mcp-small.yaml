# MCP's stage 2 at the baselines' size, with a tokenizer trained on the data. Set --model.init_from.
model:
  init_args:
    from_scratch: {layers: 1, width: 128, heads: 4, vocabulary: 4000}
    persona_order: given
    context_turns: 1
    max_positions: 128
    profile_tokens: 1
    train_encoder: true
    lr: 3.0e-3
    encoder_lr: 3.0e-4
data:
  class_path: inrole.datamodules.HistoryDataModule
  init_args: {source: chitchat, max_replies: {valid: 1000}, batch_tokens: null, batch_replies: 64}
trainer: {max_epochs: 1, gradient_clip_val: 1.0}
