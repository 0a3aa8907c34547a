# The most accurate CausalProto: ConvNeXt-T's last two stages are fine-tuned, then frozen under the prototypes.
model:
  kind: causalproto
  tuned_stages: 2
  mirrors: 4
  dropout: 0.2
train:
  epochs: 10
  batch_size: 16
  learning_rate: 3.0e-4
  bias_learning_rate: 1.0e-3
  backbone_learning_rate: 1.5e-4
  balance: 0.6
  select: [auc]
stage2:
  epochs: 20
augment:
  fresh: true
  start_size: 128
  rotation: 180
  zoom: 0.15
  stretch: 0.12
  shift: 0.06
  colour: 0.2
shortcuts:
  artefacts: 2
  discover: true
