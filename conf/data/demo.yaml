# Generated ratings, tags and trust links. Resize with data.generate.users, .items and .ratings.
source: demo
generate: {}
