# A restricted Boltzmann machine with softmax visible units.
name: rbm
family: rbm
visible: softmax
condition: none
hidden: 32
