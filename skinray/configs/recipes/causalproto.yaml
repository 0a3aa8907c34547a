# CausalProto on a frozen ConvNeXt-T: minutes on a laptop.
model:
  kind: causalproto
  dropout: 0.2
augment:
  colour: 0.1
shortcuts:
  artefacts: 2
  discover: true
