# MCP's stage 1 at the baselines' size: encoders from scratch, with a tokenizer trained on the data.
model:
  class_path: inrole.lightning_modules.ProfilePretrainer
  init_args:
    encoder: {from_scratch: {layers: 1, width: 128, heads: 4}, max_tokens: 32, history_heads: 4, habits: 0}
    losses:
      response: &paper
        class_path: InfoNCE
        init_args: {temperature: 1.0, symmetric: false, mask: false}
      sequence: *paper
      user: *paper
    backbone_lr: 1.0e-3
data:
  class_path: inrole.datamodules.ContrastiveDataModule
  init_args: {source: chitchat, batch_users: 16, pairs_per_user: 1}
trainer: {max_epochs: 1, gradient_clip_val: 1.0}
