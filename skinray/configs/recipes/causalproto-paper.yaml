# The published settings: two ResNet-50s, with every layer trained. It needs a GPU to finish in hours.
model:
  kind: causalproto
  backbone: resnet50.a1_in1k
  tuned_stages: 4
  feature_stages: 1
  shared_trunk: false
  latent_size: 128
  prototypes_per_class: 10
  dictionary_size: 50
  lambda1: 0.1
  lambda2: 0.1
  beta: 0.5
train:
  epochs: 100
  batch_size: 32
  optimizer: adam
  learning_rate: 1.0e-4
  bias_learning_rate: 1.0e-4
  backbone_learning_rate: 1.0e-4
  weight_decay: 1.0e-4
  warmup: 0
  balance: 0
  patience: 100
  select: [balanced_accuracy]
prior: training
calibrate: false
