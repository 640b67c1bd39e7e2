# A baseline that lists the most popular items.
name: popular
family: popular
