# A linear classifier on the fine-tuned encoder of `causalproto-best`, as its baseline.
extends: causalproto-best
model:
  kind: blackbox
