# MCP's stage 1 for English, as in Huang et al. (2022).
model:
  class_path: inrole.lightning_modules.ProfilePretrainer
  init_args:
    encoder: {backbone: google-bert/bert-base-uncased, max_tokens: 128, history_layers: 6, habits: 0}
    losses:
      response: &paper
        class_path: InfoNCE
        init_args: {temperature: 1.0, symmetric: false, mask: false}
      sequence: *paper
      user: *paper
    lr: 1.0e-4
data:
  class_path: inrole.datamodules.ContrastiveDataModule
  init_args:
    source: chitchat
    cleaning: paper
    split_by: user
    batch_users: 16
    pairs_per_user: 1
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
