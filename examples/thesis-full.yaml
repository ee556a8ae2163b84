# The thesis's CIFAR-100 tables at full length, clean and under noise. It needs a GPU.
name: thesis-full
preset: thesis-cifar100
arms:
  - {name: baseline, selector: none}
  - {name: random, selector: random}
  - {name: herding, selector: herding}
  - {name: CORE-high, selector: core_high}
  - {name: IL2M, selector: random, corrector: il2m}
  - {name: BiC-AN, selector: random, corrector: bic_an}
grid:
  noise.variance: [0, 0.5]
class_orders: 3
keep: final
