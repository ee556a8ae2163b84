# Chooses how `method: recommended` predicts after noisy training, on validation images. It is sized for a CPU.
name: noisy-search
preset: thesis-cifar100
network: convnet
scenario: {tasks: 8}
training: {base: {epochs: 20}, incremental: {epochs: 20}}
method: recommended
evaluate_on: validation
grid:
  noise.variance: [0.01, 0.1, 0.5]
  corrector: [none, nme]
  prediction.noisy_copies: [0, 16]
class_orders: [101]
keep: none
