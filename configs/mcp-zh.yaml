# MCP's stage 2 for Chinese: an encoder-decoder trained from scratch on [profile; query]. Set --model.init_from.
model:
  class_path: inrole.lightning_modules.ResponseGenerator
  init_args:
    backbone: google-bert/bert-base-chinese
    from_scratch: {layers: 6, width: 768, heads: 8}
    losses:
      nll: ReplyNLL
    persona_order: given
    context_turns: 1
    profile_tokens: 1
    train_encoder: true
    lr: 1.0e-4
    profile_lr: 1.0e-4
data:
  class_path: inrole.datamodules.HistoryDataModule
  init_args:
    cleaning: paper
    split_by: user
    speaker_names: false
    max_replies: {valid: 1000}
    batch_tokens: null
    batch_replies: 64
decoding: {num_beams: 12}
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
