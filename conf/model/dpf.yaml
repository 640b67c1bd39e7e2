name: dpf
family: dpf
