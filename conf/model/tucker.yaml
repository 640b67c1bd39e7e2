name: tucker
family: tucker
