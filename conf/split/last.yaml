# Test on each user's last basket.
kind: last
