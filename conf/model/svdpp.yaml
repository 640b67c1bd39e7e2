name: svdpp
family: svdpp
