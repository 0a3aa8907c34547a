# The MICA paper's Table 5. Each seed runs stage 1 once.
recipe: mica
seeds: [0, 1, 2]
metric: auc
baselines:
  all labels: {}
  half the labels: {model.label_share: 0.5}
  a tenth of the labels: {model.label_share: 0.1}
