# Real visible units, conditioned on what was rated.
name: r_crbm
family: rbm
