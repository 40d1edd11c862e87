# The nine baselines and a small MCP, each for one epoch over the same batches of replies.
fit: --model.dropout 0 --data.neighbours 8
test: --data.max_replies.test 5000 --decoding.num_beams 4
metrics: [perplexity, wrong_speaker_perplexity, bleu1, bleu2, rouge_l, p_f1, p_cover, distinct2, length]
runs:
  Seq2Seq: --config seq2seq
  MCP:
    pretrain: --config mcp-small-pretrain --model.dropout 0
    fit: --config mcp-small
  DHAP: --config dhap
  ReCoSa-P: --config recosa-p
  VHRED-P: --config vhred-p
  PerCVAE: --config per-cvae
  GPMN: --config gpmn
  PersonaWAE: --config persona-wae
  MMI-bidi: --config mmi-bidi
  MMI-antiLM: --config mmi-antilm
  Speaker: --config speaker
