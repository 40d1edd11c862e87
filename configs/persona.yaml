# The default: distilgpt2, the persona as a set, and the best of 16 replies by a ranking head and their consensus.
model:
  class_path: inrole.lightning_modules.ResponseGenerator
  init_args:
    backbone: distilbert/distilgpt2
    losses:
      nll: ReplyNLL
      ranking: {class_path: Ranking, init_args: {weight: 0.5, optional: true}}
    dropout: 0.0
data:
  class_path: inrole.datamodules.PersonaDataModule
  init_args:
    source: persona-chat
decoding:
  best_of: 16
  consensus_weight: 120.0
  top_k: 50
  temperature: 0.6
  no_repeat_ngram_size: 3
  penalize_prompt: false
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
