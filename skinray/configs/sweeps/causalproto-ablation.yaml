# The CausalProto paper's Tables 1 and 2.
recipe: causalproto
baselines:
  full: {}
  without mutual information: {model.beta: 0}
  without clustering: {model.lambda1: 0}
  without backdoor adjustment: {model.backdoor: false}
  shared prototypes: {model.shared_prototypes: true}
  black box: {recipe: blackbox}
