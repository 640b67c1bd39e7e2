# tag_r_crbm with its paper's choices. The paper keeps users with over 10 tags: data.min_tags=11.
name: tag_r_crbm_paper
family: rbm
condition: rated_and_tagged
pseudo_ratings: min_max
orientation: user
hidden: 90
epochs: 70
solver: sgd
weight_decay: 1.0
baseline: false
centre: false
normalize: false
