# A restricted Boltzmann machine with real-valued visible units, reconstructed without noise.
name: s_rbm
family: rbm
visible: linear
condition: none
