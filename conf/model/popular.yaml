name: popular
family: popular
