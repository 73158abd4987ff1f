# The second run of the bundled model: fewer easy samples, and targets that are brightened less.
seed: 2
haze:
  clear_share: 0.025
  plain_share: 0.13
  veil_share: 0.45
  max_lift: 1.3
  exposure_restored: 0.65
  normalise: 0.7
predictor:
  steps: 1400
  decay_share: 0.9
critic.steps: 300
