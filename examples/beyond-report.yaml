# `method: recommended` against the thesis's best, at full length and on test images. It needs a GPU.
name: beyond-report
preset: thesis-cifar100
arms:
  - {name: BiC-AN, selector: random, corrector: bic_an}
  - {name: recommended, method: recommended}
  - {name: CORE-high, selector: core_high, noise: {variance: 0.5}}
  - {name: recommended, method: recommended, noise: {variance: 0.5}}
class_orders: 3
keep: none
