# Train and calibrate a subhalo detector.
#
#   simlens train sources=sources.h5
#   simlens train start_from=m2 instrument=camera.yaml multipoles=0.01 logger=wandb
#   simlens train input=catalogue.h5 trainer.devices=2
#   simlens train detector=paper
#
#   start_from=m1              adapt this model, instead of starting from nothing
#   images.training=30000      mocks to learn from
#   images.calibration=50000   smooth lenses that set the threshold
#   trainer.max_epochs=8       passes through the training images
#   trainer.devices=1          GPUs, or CPU processes, that share each batch
#   trainer.precision=32-true  or bf16-mixed, the default on a GPU that has it
#   detector.width=8           of the ResNet-50; 64 is its full width
defaults: [base, dark_matter: standard, detector: residuals, _self_]
