# A restricted Boltzmann machine with real-valued visible units, conditioned on what was rated.
name: r_crbm
family: rbm
