name: bias
family: bias
