# A preset is a layer of spec fields, plus `class_count` and `domain_count`, which describe its benchmark's dataset.

thesis-cifar100:
  description: "CIFAR-100 as in the thesis: 20 base classes that are never scored, then 16 tasks of 5."
  dataset: cifar100
  class_count: 100
  network: resnet32
  scenario: {base_classes: 20, increment: 5, base: pretrain, clean_base: true}
  memory: {per_class: 20}
  training:
    batch_size: 128
    last_batch: drop
    augment: crop_flip
    normalize: &cifar100_statistics {mean: [0.5071, 0.4867, 0.4408], sd: [0.2675, 0.2565, 0.2761]}
    mask_unseen: false
    base: {epochs: 300, lr: 0.1, schedule: {kind: plateau, patience: 60}}
    incremental: {epochs: 70, lr: 0.1, divide_lr_by_task: true, schedule: {kind: plateau, patience: 15}}

thesis-tinyimagenet:
  description: "Tiny ImageNet as in the thesis: 50 base classes that are never scored, then 15 tasks of 10."
  dataset: tinyimagenet
  class_count: 200
  network: resnet18
  scenario: {base_classes: 50, increment: 10, base: pretrain, clean_base: true}
  memory: {per_class: 20}
  training:
    batch_size: 64
    last_batch: drop
    augment: resized_crop_flip
    normalize: &imagenet_statistics {mean: [0.485, 0.456, 0.406], sd: [0.229, 0.224, 0.225]}
    mask_unseen: false
    base: {epochs: 120, lr: 0.1, schedule: {kind: plateau, patience: 10}}
    incremental: {epochs: 35, lr: 0.1, divide_lr_by_task: true, schedule: {kind: plateau, patience: 5}}

standard-cifar100:
  description: "The field's common protocol: CIFAR-100 in ten tasks of ten, with 2,000 exemplars."
  dataset: cifar100
  class_count: 100
  network: resnet32
  scenario: {increment: 10}
  memory: {total: 2000}
  class_orders: [1993]
  training:
    batch_size: 128
    augment: crop_flip
    normalize: *cifar100_statistics
    base: &pycil_base {epochs: 200, lr: 0.1, schedule: {kind: steps, milestones: [0.3, 0.6, 0.85]}}
    incremental: &pycil_incremental
      {epochs: 170, lr: 0.1, weight_decay: 2e-4, schedule: {kind: steps, milestones: [0.47, 0.706]}}

standard-imagenet100:
  description: "ImageNet-100 in ten tasks of ten on ResNet-18, with 2,000 exemplars. Add it as imagenet100."
  dataset: imagenet100
  class_count: 100
  network: {kind: resnet18, crop: 0.875}
  scenario: {increment: 10, label_order: text}
  memory: {total: 2000}
  class_orders: [1993]
  training:
    batch_size: 128
    augment: resized_crop_flip
    normalize: *imagenet_statistics
    base: *pycil_base
    incremental: *pycil_incremental

pretrained-cifar100:
  description: "CIFAR-100 in 20 tasks of 5 on a frozen ViT-B/16 from ImageNet-21k, as LAMDA-PILOT prepares its images."
  dataset: cifar100
  class_count: 100
  network: &pilot_network
    kind: timm
    name: vit_base_patch16_224.augreg_in21k
    frozen: true
    interpolation: bicubic
    crop: 0.875
    mean: 0
    sd: 1
  scenario: {increment: 5}
  class_orders: [1993]
  training:
    batch_size: 48
    augment: resized_crop_flip

pretrained-imagenet-r:
  description: "ImageNet-R in 10 tasks of 20 on a frozen ViT-B/16 from ImageNet-21k. Add it as imagenet-r."
  dataset: imagenet-r
  class_count: 200
  network: *pilot_network
  scenario: {increment: 20, label_order: text}
  class_orders: [1993]
  training: &pilot_training
    batch_size: 48
    augment: {kind: resized_crop_flip, scale: [0.05, 1], fused: true}

pretrained-imagenet-a:
  description: "ImageNet-A in 20 tasks of 10 on a frozen ViT-B/16 from ImageNet-21k. Add it as imagenet-a."
  dataset: imagenet-a
  class_count: 200
  network: *pilot_network
  scenario: {increment: 10, label_order: text}
  class_orders: [1993]
  training: *pilot_training

pretrained-cub200:
  description: "CUB-200 in 20 tasks of 10 on a frozen ViT-B/16 from ImageNet-21k. Add it as cub200."
  dataset: cub200
  class_count: 200
  network: *pilot_network
  scenario: {increment: 10, label_order: text}
  class_orders: [1993]
  training: *pilot_training

pretrained-omnibenchmark:
  description: "OmniBenchmark in 10 tasks of 30 on a frozen ViT-B/16 from ImageNet-21k. Add it as omnibenchmark."
  dataset: omnibenchmark
  class_count: 300
  network: *pilot_network
  scenario: {increment: 30, label_order: text}
  class_orders: [1993]
  training: *pilot_training

pretrained-vtab:
  description: "VTAB in 5 unshuffled tasks of 10 on a frozen ViT-B/16 from ImageNet-21k. Add it as vtab."
  dataset: vtab
  class_count: 50
  network: *pilot_network
  scenario: {increment: 10, label_order: text}
  class_orders: unshuffled
  training: *pilot_training

fewshot-cifar100:
  description: "CIFAR-100 in label order: 60 base classes, then 8 tasks of 5 with 5 images each, on TEEN's ResNet-20."
  dataset: cifar100
  class_count: 100
  network: resnet20
  scenario: {base_classes: 60, increment: 5, shots: 5}
  class_orders: unshuffled
  training:
    batch_size: 256
    augment: {kind: autoaugment, cutout: 16, after: crop_flip}
    normalize: *cifar100_statistics
    optimizer: nesterov
    base: {epochs: 600, lr: 0.1, schedule: cosine}
    incremental: {epochs: 100, lr: 0.01, schedule: cosine}

longtail-cifar100:
  description: "CIFAR-100 with 500 down to 5 images a class, shuffled: 50 base classes, then 10 tasks of 5."
  dataset: cifar100
  class_count: 100
  network: resnet32
  scenario: {base_classes: 50, increment: 5, imbalance: {ratio: 0.01, order: shuffled}}
  memory: {per_class: 20}
  class_orders: [1993]
  training:
    batch_size: 128
    augment: {kind: resized_crop_flip, padding: 4}
    normalize: {mean: [0.5071, 0.4866, 0.4409], sd: [0.2009, 0.1984, 0.2023]}
    base: &longtail_phase {epochs: 160, lr: 0.1, schedule: {kind: steps, milestones: [0.5, 0.75]}}
    incremental: *longtail_phase

domain-domainnet:
  description: "DomainNet's six domains in alphabetical order, on a frozen ViT-B/16. Add it as domainnet."
  dataset: domainnet
  class_count: 345
  domain_count: 6
  network:
    kind: timm
    name: vit_base_patch16_224.augreg_in21k_ft_in1k
    frozen: true
    interpolation: bilinear
    crop: 0.875
    mean: [0.485, 0.456, 0.406]
    sd: [0.229, 0.224, 0.225]
  scenario: {kind: domain}
  class_orders: unshuffled
  training:
    batch_size: 128
    augment: {kind: resized_crop_flip, fused: true}

esgr-cifar100:
  description: "CIFAR-100 as in the ESGR paper: LeNet, ten classes at a time, and one generator for each class."
  dataset: cifar100
  class_count: 100
  network: lenet
  scenario: {increment: 10}
  memory: {total: 2000}
  replay: {per_class: 500}
  generator: wgan_gp
  class_orders:
    - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
       29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55,
       56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82,
       83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99]
  training:
    batch_size: 128
    augment: none
    normalize: {mean: per_pixel, sd: [1]}
    base: {epochs: 70, lr: 0.01, weight_decay: 1e-5, schedule: {kind: steps, milestones: [0.7, 0.9], factor: 0.2}}
    incremental: {epochs: 70, lr: 0.01, weight_decay: 1e-5, schedule: {kind: steps, milestones: [0.7, 0.9], factor: 0.2}}

esgr-dogs:
  description: "ImageNet-Dogs as in the ESGR paper. Add the 120 classes first: cil dataset add dogs PATH --size 64."
  dataset: dogs
  class_count: 120
  network: small_resnet
  scenario: {increment: 10}
  memory: {total: 2400}
  replay: {per_class: 1300}
  generator: acgan
  training:
    batch_size: 128
    augment: none
    normalize: {mean: per_pixel, sd: [1]}
    base: &dogs
      epochs: 60
      lr: 0.2
      weight_decay: 1e-5
      schedule: {kind: steps, milestones: [0.333, 0.5, 0.667, 0.833], factor: 0.2}
    incremental: *dogs
