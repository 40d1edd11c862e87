# Stage 1, the default: a profile of style features, trained on two samples of each user's replies.
model:
  class_path: inrole.lightning_modules.ProfilePretrainer
  init_args:
    losses:
      sample: InfoNCE
data:
  class_path: inrole.datamodules.ContrastiveDataModule
  init_args:
    source: chitchat
    epoch_batches: 100
trainer:
  max_epochs: 4
