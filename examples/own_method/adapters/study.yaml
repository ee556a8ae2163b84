name: adapters-against-ease
dataset: photos
network: {kind: timm, name: vit_tiny_patch16_224.augreg_in21k_ft_in1k}
scenario: {increment: 5}
arms:
  - {name: adapters, method: adapters}
  - {name: ease, method: ease}
class_orders: 6
