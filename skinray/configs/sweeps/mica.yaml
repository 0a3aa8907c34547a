recipe: mica
search: optuna
seeds: [0, 1, 2]
metric: auc
trials: 24
space:
  model.tau1: {low: 0.05, high: 0.5, log: true}
  model.tau2: {low: 0.05, high: 0.5, log: true}
  model.tau3: {low: 0.05, high: 0.5, log: true}
  model.lambda1: {low: 0.1, high: 3, log: true}
  model.lambda2: {low: 0.1, high: 3, log: true}
  model.lambda3: {low: 0.1, high: 10, log: true}
  model.beta: {low: 0.1, high: 2, log: true}
baselines:
  default: {}
