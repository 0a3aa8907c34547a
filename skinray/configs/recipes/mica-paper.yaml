# The published settings, with the epochs and batch size of the authors' code. For PH2, set model.beta=0.5.
model:
  kind: mica
  backbone: resnet50.a1_in1k
  text_encoder: emilyalsentzer/Bio_ClinicalBERT
  tuned_stages: 4
  feature_stages: 2
  tau1: 0.25
  tau2: 0.2
  tau3: 0.1
  equal_texts_match: false
  beta: 1.0
  heatmap: attention
train:
  epochs: 50
  batch_size: 32
  optimizer: adam
  learning_rate: 5.0e-5
  bias_learning_rate: 5.0e-5
  backbone_learning_rate: 5.0e-5
  weight_decay: 0
  warmup: 0
  balance: 0
  patience: 50
  select: [concept_auc]
stage2:
  epochs: 100
  batch_size: 32
  optimizer: adam
  learning_rate: 1.0e-4
  bias_learning_rate: 1.0e-4
  weight_decay: 0
  warmup: 0
  balance: 0
  patience: 100
  select: [auc]
prior: training
calibrate: false
