# A small MCP with and without stage 1, and its five ablations, on 30,000 replies.
pretrain: --config mcp-small-pretrain --model.dropout 0
fit: --config mcp-small --model.dropout 0 --data.neighbours 8 --data.max_replies.train 30000
test: --data.max_replies.test 2000
metrics: [perplexity, wrong_speaker_perplexity, bleu1, rouge_l, p_f1]
runs:
  MCP: {pretrain: ""}
  no-pretraining: >-
    --model.encoder '{from_scratch: {layers: 1, width: 128, heads: 4}, max_tokens: 32, history_heads: 4, habits: 0}'
  no-utterance-encoder: {pretrain: --config no-utterance-encoder}
  no-history-encoder: {pretrain: --config no-history-encoder}
  no-response-pairs: {pretrain: --config no-response-pairs}
  no-sequence-pairs: {pretrain: --config no-sequence-pairs}
  no-user-pairs: {pretrain: --config no-user-pairs}
