"""A causal transformer over each user's events, after SASRec (Kang and McAuley 2018)."""
