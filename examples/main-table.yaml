# A paper's main table: three datasets, two splits each, and eight methods on ViT-B/16. It needs a GPU.
# Add imagenet-r, imagenet-a and cub200 first. Their presets differ only in the dataset and the split.
name: main-table
preset: pretrained-imagenet-r
grid:
  dataset: [imagenet-r, imagenet-a, cub200]
  scenario.increment: [20, 10]
  method: [simplecil, ranpac, l2p, dualprompt, coda_prompt, aper, ease, mos]
class_orders: [1993, 1994, 1995, 1996, 1997]
keep: none
