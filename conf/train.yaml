# Train and calibrate a subhalo detector.
#
#   simlens train sources=sources.h5
#   simlens train instrument=camera.yaml multipoles=0.01 logger=wandb
#
#   images.training=50000      mocks to fit and learn from   trainer.max_epochs=8
#   images.calibration=30000   smooth lenses for thresholds  trainer.precision=32-true|bf16-mixed
#   start_from=m1              start from a model            detector.width=16
defaults: [base, _self_]
