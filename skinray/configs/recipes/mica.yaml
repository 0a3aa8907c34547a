# MICA on a ConvNeXt-T whose last stage is aligned with the concepts: minutes on a laptop.
model:
  kind: mica
  tuned_stages: 1
  dropout: 0.1
  # A larger weight leaks the diagnosis through the concept scores, which then detect their concepts less well.
  beta: 0.04
  true_concept_share: 0.5
train:
  epochs: 4
  batch_size: 32
  bias_learning_rate: 1.0e-3
  backbone_learning_rate: 5.0e-5
  balance: 0
  select: [concept_auc]
stage2:
  epochs: 40
  batch_size: 64
  learning_rate: 2.0e-3
  bias_learning_rate: 0.1
  weight_decay: 12
  balance: 0
  patience: 40
  select: [auc, concept_auc]
augment:
  views: 4
  colour: 0.1
  rotation: 20
  zoom: 0.15
shortcuts:
  artefacts: 1
  discover: true
