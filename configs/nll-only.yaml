# Overlay: no loss but the negative log-likelihood, and plain greedy decoding.
model:
  init_args:
    losses:
      nll: ReplyNLL
decoding:
  best_of: 1
  consensus_weight: 0.0
  cache_weight: 1.0
  top_k: null
  temperature: null
  no_repeat_ngram_size: null
  penalize_prompt: true
