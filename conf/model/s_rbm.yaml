# Real visible units, reconstructed without noise.
name: s_rbm
family: rbm
visible: linear
condition: none
