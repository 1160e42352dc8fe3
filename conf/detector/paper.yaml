# @package _global_
# O'Riordan's recipe: torchvision's full ResNet-50 on raw pixels of ideal images. It needs weeks of GPU time.
detector: {input: pixels, width: 64}
images: {training: 4000000, validation: 400000}
training: {share: 0.5, count: [1, 4], v_max: [10, 158], r_max: [1, 28]}
learn_systematics: false
trainer: {schedule: plateau, learning_rate: null, max_epochs: 1000, weight_decay: 0}
