name: dgd
family: dgd
