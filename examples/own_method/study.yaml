name: typical-against-herding
dataset: photos
network: convnet
scenario: {increment: 5}
training: {batch_size: 32, augment: crop_flip, base: {epochs: 10}, incremental: {epochs: 10}}
memory: {per_class: 10}
grid:
  selector: [herding, typical]
class_orders: 5
