# r_crbm_c, with pseudo-ratings from tags.
name: tag_r_crbm
family: rbm
condition: rated_and_tagged
pseudo_ratings: calibrated
