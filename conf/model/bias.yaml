# A baseline that predicts the mean rating plus a bias for the user and one for the item.
name: bias
family: bias
