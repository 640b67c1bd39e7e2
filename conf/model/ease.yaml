# EASE, a linear item-to-item model of clicks.
name: ease
family: ease
