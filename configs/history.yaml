# Stage 2, the default: distilgpt2 with the profile, retrieval and an n-gram cache. Set --model.init_from.
model:
  class_path: inrole.lightning_modules.ResponseGenerator
  init_args:
    backbone: distilbert/distilgpt2
    losses:
      nll: ReplyNLL
      ranking: {class_path: Ranking, init_args: {weight: 0.25, distractors: 2, same_speaker: 1, optional: true}}
    dropout: 0.0
    profile_tokens: 4
    retrieve: 4
    cache_replies: 1000
data:
  class_path: inrole.datamodules.HistoryDataModule
  init_args:
    source: chitchat
    max_replies: {valid: 1000}
decoding:
  best_of: 8
  top_k: 50
  temperature: 0.8
  cache_weight: 1.4
  no_repeat_ngram_size: 3
  penalize_prompt: false
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
