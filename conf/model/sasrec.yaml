name: sasrec
family: sasrec
