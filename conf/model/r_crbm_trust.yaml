# r_crbm, blended with the nearest trusted friends.
name: r_crbm_trust
family: rbm
trust: true
