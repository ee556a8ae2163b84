# `recommended` with one ResNet-18, DER and FOSTER on the field's common protocol, at full length. It needs a GPU.
name: standard-large
preset: standard-cifar100
arms:
  - {name: recommended, method: recommended, network: resnet18_cifar}
  - {name: DER, method: der, network: resnet18_cifar}
  - {name: FOSTER, method: foster}
keep: none
