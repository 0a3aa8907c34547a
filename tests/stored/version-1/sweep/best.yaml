seed: 0
model:
  backbone: test_resnet
  pretrained: false
  image_size: 64
  tuned_stages: 0
  feature_stages: 2
  mirrors: 1
  dropout: 0.2
  kind: causalproto
  latent_size: 16
  sharpness: 4.0
  prototypes_per_class: 2
  dictionary_size: 6
  lambda1: 0.1
  lambda2: 0.1
  beta: 0.5
  critic_steps: 3
  backdoor: true
  shared_prototypes: false
  shared_trunk: true
  fine_heatmaps: false
train:
  epochs: 4
  batch_size: 16
  optimizer: adamw
  learning_rate: 0.001
  bias_learning_rate: 0.03
  backbone_learning_rate: 0.0001
  weight_decay: 0.05
  warmup: 0.05
  balance: 0.5
  patience: 10
  select:
  - balanced_accuracy
  - auc
augment:
  views: 2
  fresh: false
  flips: true
  rotation: 0.0
  zoom: 0.0
  stretch: 0.0
  shift: 0.0
  colour: 0.1
shortcuts:
  artefacts: 2.0
  discover: true
  agreement: 0.85
calibrate: true
prior: uniform
abstain: true
coverage: 0.9
precision: float32
