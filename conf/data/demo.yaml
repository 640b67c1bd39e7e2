# Generated ratings, tags and trust links. Set their sizes with data.generate.users, .items and .ratings.
generate: {}
