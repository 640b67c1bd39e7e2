# A baseline that lists what is most popular in the latest 5 % of the rows.
name: trending
family: popular
latest: 0.05
