recipe: causalproto
search: optuna
trials: 40
space:
  model.lambda1: {low: 0.01, high: 1, log: true}
  model.lambda2: {low: 0.01, high: 1, log: true}
  model.beta: {low: 0.05, high: 2, log: true}
  model.prototypes_per_class: [5, 10, 20]
  model.dictionary_size: [10, 50, 100]
baselines:
  default: {}
