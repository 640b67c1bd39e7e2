name: hybrid
family: hybrid
