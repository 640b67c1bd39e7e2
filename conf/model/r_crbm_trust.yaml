# r_crbm, blended with the predictions for a user's nearest trusted friends.
name: r_crbm_trust
family: rbm
trust: true
