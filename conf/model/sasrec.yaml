# SASRec, a transformer that predicts a user's next item.
name: sasrec
family: sasrec
