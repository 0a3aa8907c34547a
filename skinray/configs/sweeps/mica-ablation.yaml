# The MICA paper's Table 4.
recipe: mica
seeds: [0, 1, 2]
metric: auc
baselines:
  all three levels: {}
  no alignment: {model.lambda1: 0, model.lambda2: 0, model.lambda3: 0}
  image: {model.lambda2: 0, model.lambda3: 0}
  image and token: {model.lambda3: 0}
  image and concept: {model.lambda2: 0}
  token and concept: {model.lambda1: 0}
