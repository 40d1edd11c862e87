# ORIG on GPT-2 as in Chen et al. (2023): a KL term between the given persona order and one shuffle.
model:
  class_path: inrole.lightning_modules.ResponseGenerator
  init_args:
    backbone: openai-community/gpt2
    persona_order: given
    context_turns: 3
    losses:
      nll: ReplyNLL
      kl:
        class_path: ConsistencyKL
        init_args: {weight: 200.0, divergence: symmetric}
    dropout: 0.0
    lr: 2.0e-5
    weight_decay: 0.0
    warmup: 0.0
    decay: false
data:
  class_path: inrole.datamodules.PersonaDataModule
  init_args:
    source: persona-chat
    batch_tokens: null
    batch_replies: 64
decoding: {top_k: 50, top_p: 0.9}
trainer:
  max_epochs: 10
seed_everything: 42
