# The thesis's CIFAR-100 comparison, cut down to about 20 minutes of CPU time:
# a small network, 12 of the 16 tasks, and a seventh of the epochs.
name: thesis-short
preset: thesis-cifar100
network: convnet
scenario: {tasks: 12}
training:
  base: {epochs: 45}
  incremental: {epochs: 10}
arms:
  - {name: baseline, selector: none}
  - {name: random, selector: random}
  - {name: herding, selector: herding}
  - {name: CORE-high, selector: core_high}
  - {name: IL2M, selector: random, corrector: il2m}
  - {name: BiC-AN, selector: random, corrector: bic_an}
class_orders: 3
seeds: 2
