# The iCaRL and LwF rows of the ESGR paper's table. The paper took both from iCaRL's released code, whose settings these are.
# Its "LwF" is iCaRL without the nearest mean of exemplars, so one training serves both.
name: esgr-rivals
preset: esgr-cifar100
method: icarl
loss: sigmoid_distillation
training: {augment: crop_flip, base: &phase {lr: 2, weight_decay: 2e-5}, incremental: *phase}
arms:
  - {name: iCaRL}
  - {name: LwF, corrector: none}
seeds: 2
keep: none
