# Keys and defaults come from each command's settings class. Hydra itself writes nothing for a single run.
defaults:
  - settings
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_
hydra:
  run: {dir: .}
  sweep: {dir: runs/sweeps, subdir: .}
  output_subdir: null
