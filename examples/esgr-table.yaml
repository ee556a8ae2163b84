# The ESGR paper's CIFAR-100 table on its first five tasks, with generators of half its width and a quarter of its
# iterations. It needs a GPU. For the paper's size, remove `scenario` and each `width`, and multiply `iterations` by 4.
name: esgr-table
preset: esgr-cifar100
scenario: {tasks: 5}
generator: {width: 64, iterations: 2500}
arms:
  - {name: Joint, method: joint, bound: true}
  - &icarl
    name: iCaRL
    method: icarl
    loss: sigmoid_distillation
    training: {augment: crop_flip, base: &phase {lr: 2, weight_decay: 2e-5}, incremental: *phase}
  - {<<: *icarl, name: LwF, corrector: none}
  - name: DGR
    method: dgr
    generator: {width: 64, iterations: 5000, lr: 1e-4}
    training: {base: {lr: 0.02}, incremental: {lr: 0.02}}
  - {name: ESGR-mix, method: esgr_mix}
  - {name: ESGR-gens, method: esgr_gens}
  - {name: ESGR-reals, method: esgr_reals}
