# A restricted Boltzmann machine with softmax visible units, conditioned on what was rated.
name: crbm
family: rbm
visible: softmax
hidden: 32
