# A Tucker decomposition of the ratings by user, item and period.
name: tucker
family: tucker
