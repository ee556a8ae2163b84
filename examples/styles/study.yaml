# Domain-incremental learning of ten classes in four styles, on ViT-Tiny at 64 pixels. make_dataset.py writes the data.
name: styles
dataset: styles
scenario: {kind: domain}
network: {kind: timm, name: vit_tiny_patch16_224.augreg_in21k_ft_in1k, frozen: true, size: 64, crop: null}
training: &training
  batch_size: 16
  augment: none
  base: &phase {epochs: 3, lr: 0.002}
  incremental: *phase
arms:
  - {name: S-Prompts, method: s_prompts, training: *training}
  - {name: one head, method: finetune}
  - {name: one head + replay, selector: random, memory: {per_class: 8}}
  - {name: prototypes, method: simplecil}
class_orders: 4
keep: none
