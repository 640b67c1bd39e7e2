# Dynamic group discovery, which finds overlapping groups from users' preferences over time.
name: dgd
family: dgd
