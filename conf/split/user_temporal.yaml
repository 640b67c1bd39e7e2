kind: user_temporal
