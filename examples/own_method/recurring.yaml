# cil run examples/own_method/recurring.yaml --plugin examples/own_method/recurring.py
name: recurring classes
dataset: digits
scenario: {kind: recurring, increment: 2, first_share: 0.5, rate: 0.2}
class_orders: 5
arms:
  - {method: finetune}
  - {method: lwf}
  - {method: icarl, memory: {per_class: 5}}
