# Softmax visible units.
name: rbm
family: rbm
visible: softmax
condition: none
hidden: 32
