# Long-tailed CIFAR-100 (10,847 training images), sized for a CPU: a small network, 5 later tasks, and few epochs.
name: longtail
preset: longtail-cifar100
network: convnet
scenario: {increment: 10}
training:
  batch_size: 64
  augment: crop_flip
  base: {epochs: 10, schedule: cosine}
  incremental: {epochs: 4, lr: 0.02, schedule: cosine}
arms:
  - {name: replay, selector: herding}
  - {name: replay + logit adjustment, selector: herding, corrector: logit_adjust}
  - {name: iCaRL, method: icarl}
  - {name: prototypes, method: simplecil}
class_orders: 5
keep: none
