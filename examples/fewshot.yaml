# Few-shot CIFAR-100, sized for a CPU: a small network, 4 base epochs, and no AutoAugment.
name: fewshot
preset: fewshot-cifar100
network: convnet
head: fixed_cosine  # TEEN's head for every arm, so that all share one base network.
training:
  batch_size: 64
  augment: crop_flip
  base: {epochs: 4}
  incremental: {epochs: 2}
metrics: [base_accuracy, novel_accuracy, harmonic_accuracy]
arms:
  - {name: TEEN, method: teen}
  - {name: prototypes, method: simplecil}
  - {name: iCaRL, method: icarl}
class_orders: 5
keep: none
