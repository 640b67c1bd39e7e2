name: ease
family: ease
