# Test on each user's latest rows.
kind: user_temporal
