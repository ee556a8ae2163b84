finetune:
  summary: "Cross-entropy on the new classes alone: the lower bound."
  overrides: {selector: none, loss: cross_entropy, corrector: none}
  search:
    training.incremental.lr: &lr {low: 1e-3, high: 0.3, log: true}
    training.incremental.weight_decay: &decay {low: 1e-5, high: 5e-3, log: true}

lwf:
  summary: "Learning without Forgetting: no memory, and the previous network as a teacher."
  overrides: {selector: none, loss: lwf, corrector: none}
  search:
    training.incremental.lr: *lr
    loss.weight: &weight {low: 0.25, high: 16, log: true}
    loss.temperature: &temperature [1, 2, 4]

joint:
  summary: "Stores every image and trains from scratch on each task: the upper bound."
  overrides: {selector: random, memory: {per_class: 1000000000}, training: {incremental: {restart: true}}}
  search:
    training.incremental.lr: *lr
    training.incremental.weight_decay: *decay

icarl:
  summary: "iCaRL: herding, distillation, and the nearest mean of exemplars."
  overrides: {selector: &herding {kind: herding, augmented: false}, loss: distillation, corrector: nme}
  search:
    training.incremental.lr: *lr
    loss.weight: *weight
    loss.temperature: *temperature

eeil:
  summary: "End-to-end incremental learning: distillation, then balanced fine-tuning on the exemplars."
  overrides: {selector: *herding, loss: distillation, rebalance: finetune}
  search:
    training.incremental.lr: *lr
    loss.weight: *weight
    loss.temperature: *temperature
    rebalance.lr_factor: {low: 0.01, high: 1, log: true}

bic:
  summary: "BiC: distillation, then a scale and an offset for the new logits, fitted on held-out images."
  overrides: {selector: *herding, loss: {kind: distillation, by_class_share: true}, rebalance: bic}
  search:
    training.incremental.lr: *lr
    loss.weight: *weight
    loss.temperature: *temperature
    rebalance.hold_out: [0.1, 0.2]

wa:
  summary: "Weight aligning: distillation, then the new rows of the head scaled to the old rows' norm."
  overrides: {selector: *herding, loss: {kind: distillation, by_class_share: true}, rebalance: weight_align}
  search:
    training.incremental.lr: *lr
    loss.weight: *weight
    loss.temperature: *temperature

lucir:
  summary: "LUCIR: a cosine head on features of both signs, feature distillation and a margin ranking loss."
  overrides: {selector: *herding, head: cosine, loss: lucir}
  network_defaults: {last_relu: false}
  search:
    training.incremental.lr: *lr
    loss.weight: {low: 1, high: 20, log: true}
    loss.margin: {low: 0.1, high: 0.8}

der_pp:
  summary: "DER++: replays exemplars with the logits that they had during training."
  overrides: {selector: random, replay: halves, loss: online_dark_experience}
  search:
    training.incremental.lr: *lr
    loss.alpha: {low: 0.03, high: 1, log: true}
    loss.beta: {low: 0.1, high: 2, log: true}

gdumb:
  summary: "GDumb: stores a balanced random memory, and trains from scratch on it alone, with CutMix and warm restarts."
  overrides:
    selector: random
    replay: memory_only
    training:
      batch_size: 16
      augment: cutmix
      incremental: {restart: true, epochs: 256, lr: 0.05, weight_decay: 1e-6, schedule: warm_restarts}
  search:
    training.incremental.lr: *lr
    training.incremental.weight_decay: {low: 1e-6, high: 5e-3, log: true}

simplecil:
  summary: "SimpleCIL: no training after the base, and one prototype for each class."
  overrides: {selector: none, corrector: prototypes, training: {incremental: {epochs: 0}}}
  search:
    training.base.lr: *lr

ranpac:
  summary: "RanPAC: no training after the base, and ridge regression on a random projection of the features."
  overrides: {selector: none, corrector: ranpac, training: {incremental: {epochs: 0}}}
  search:
    corrector.width: [2500, 5000, 10000, 15000]

fecam:
  summary: "FeCAM: no training after the base, and a Mahalanobis distance to each class under its own covariance."
  overrides: {selector: none, corrector: fecam, training: {incremental: {epochs: 0}}}
  search:
    corrector.shrinkage: {low: 0.1, high: 30, log: true}
    corrector.off_diagonal: [0, 1]
    corrector.power: [0.5, 1]

teen:
  summary: "TEEN: no training after the base, and prototypes that are shifted towards those of similar base classes."
  overrides: {selector: none, head: fixed_cosine, corrector: teen, training: {incremental: {epochs: 0}}}
  search:
    corrector.shift_weight: {low: 0, high: 0.8}
    corrector.similarity_scale: [8, 16, 32, 64]

esgr_mix:
  summary: "ESGR: each old class is its exemplars, filled up from its own generator."
  overrides: {selector: softmax_top, replay: mix}
  search:
    training.incremental.lr: *lr
    training.incremental.weight_decay: *decay

esgr_gens:
  summary: "ESGR with no stored image: each old class comes from its own generator."
  overrides: {selector: none, replay: gens}
  search:
    training.incremental.lr: *lr
    training.incremental.weight_decay: *decay

esgr_reals:
  summary: "ESGR with no generator: each old class is its exemplars, oversampled."
  overrides: {selector: softmax_top, replay: reals}
  search:
    training.incremental.lr: *lr
    training.incremental.weight_decay: *decay

dgr:
  summary: "Deep generative replay: one generator for all earlier classes, labelled by the previous network."
  overrides: {selector: none, replay: dgr, generator: wgan_gp, loss: {kind: weighted_replay, per_image: true}}
  search:
    training.incremental.lr: *lr
    loss.new_weight: {low: 0.3, high: 0.9}

recommended:
  summary: "Herding, balanced softmax with strong distillation, a cosine schedule, and the nearest mean of exemplars."
  overrides:
    selector: herding
    loss: {kind: balanced_distillation, weight: 4}
    corrector: nme
    training: {incremental: {schedule: cosine}}
  noisy_overrides: {corrector: none, prediction: {noisy_copies: 16}}
  search:
    training.incremental.lr: *lr
    loss.weight: *weight
    loss.temperature: *temperature
    loss.strength: {low: 0.5, high: 1.5}
