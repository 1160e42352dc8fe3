# Train and calibrate a subhalo detector.
#
#   simlens train sources=sources.h5
#   simlens train start_from=m2 instrument=camera.yaml multipoles=0.01 logger=wandb
#   simlens train input=catalogue.h5 trainer.devices=2
#   simlens train detector=paper
#
#   images.training=30000      mocks to fit and learn from   trainer.max_epochs=8
#   images.calibration=50000   smooth lenses for thresholds  trainer.precision=32-true|bf16-mixed
#   start_from=m1              start from a model            detector.width=8, or 64 for full width
defaults: [base, detector: residuals, _self_]
