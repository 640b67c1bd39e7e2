# Dynamic Poisson factorization, for events that change over time.
name: dpf
family: dpf
