# A linear classifier on the features of `causalproto`, as its baseline.
model:
  kind: blackbox
  dropout: 0.2
augment:
  colour: 0.1
