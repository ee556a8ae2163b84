# Trains on heavy noise, and scores clean images with and without noisy copies of them.
# It is sized for a CPU: a small network, 8 of the thesis's 16 tasks, and 20 epochs.
name: noisy-prediction
preset: thesis-cifar100
network: convnet
scenario: {tasks: 8}
training: {base: {epochs: 20}, incremental: {epochs: 20}}
noise: {variance: 0.5}
arms:
  - {name: CORE-high, selector: core_high}
  - {name: recommended, method: recommended}
  - {name: with nme, method: recommended, corrector: nme}
grid:
  prediction.noisy_copies: [0, 16]
class_orders: 3
keep: none
