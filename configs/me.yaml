# A bot that talks like you: LoRA on a small chat model, on your own replies. Set --data.source.
model:
  class_path: inrole.lightning_modules.ResponseGenerator
  init_args:
    backbone: auto  # SmolLM2-360M-Instruct with a GPU or 12 GiB of memory, and otherwise SmolLM2-135M-Instruct
    lora: {rank: 16}
    persona_order: given  # supported by `inrole export --plain`
    row_replies: 8
    cache_replies: 200
    lr: 5.0e-4
    warmup: 0.01
data:
  class_path: inrole.datamodules.HistoryDataModule
  init_args:
    only_me: true
    val_fraction: 0.05
    test_fraction: 0.05
    max_replies: {valid: 150, test: 500}
    batch_tokens: 1024
decoding: {top_k: 50, top_p: 0.9, temperature: 0.7, max_new_tokens: 48, no_repeat_ngram_size: 3, penalize_prompt: false}
trainer:
  max_epochs: 4
  val_check_interval: 0.5
  gradient_clip_val: 1.0
  enable_model_summary: false
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/nll, patience: 2}
    - class_path: inrole.callbacks.TimeEstimate
