# Tunes three methods alike on validation images, then compares them on as many class orders as it takes.
# It is sized for half an hour of CPU time: a small network, and 30 of CIFAR-100's classes in each order.
name: tuned
dataset: cifar100
network: convnet
scenario: {increment: 5, tasks: 6}
memory: {per_class: 20}
training: {base: {epochs: 15}, incremental: {epochs: 10}}
arms:
  - {name: iCaRL, method: icarl, search: default}
  - {name: WA, method: wa, search: default}
  - {name: recommended, method: recommended, search: default}
tuning: {trials: 20}
class_orders: {until: settled, max: 30, margin: 0.005}
keep: none
