name: wpa_fcm
family: neighbours
