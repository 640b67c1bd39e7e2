# dgd with its paper's choices. docs/dynamic-groups.md explains each one.
name: dgd_paper
family: dgd
counts: values
bursts: false
unobserved: 0.0
activity: 1.0
predictor: tucker
solver: sgd
tucker_rank: 10
tucker_epochs: 25
centre_items: false
density: count
refine: 0
overlap: border
common_ground: 0.0
affinity: 0.0
alpha: 1.0
