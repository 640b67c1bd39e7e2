# r_crbm, which is also conditioned on what was tagged.
name: r_crbm_c
family: rbm
condition: rated_and_tagged
