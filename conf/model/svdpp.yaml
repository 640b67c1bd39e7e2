# SVD++, a matrix factorization of ratings that also learns from which items were rated.
name: svdpp
family: svdpp
