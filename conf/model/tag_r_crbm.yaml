# r_crbm_c, which also learns from pseudo-ratings that are derived from tags.
name: tag_r_crbm
family: rbm
condition: rated_and_tagged
pseudo_ratings: calibrated
