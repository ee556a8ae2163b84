name: demo
description: Does CORE-high beat herding, and does BiC-AN beat IL2M? On 8x8 digits, with ten exemplars a class.
dataset: digits
scenario: {increment: 2}
memory: {per_class: 10}
arms:
  - {name: baseline, selector: none}
  - {name: random, selector: random}
  - {name: herding, selector: herding}
  - {name: CORE-high, selector: core_high}
  - {name: IL2M, selector: random, corrector: il2m}
  - {name: BiC-AN, selector: random, corrector: bic_an}
class_orders: 8
