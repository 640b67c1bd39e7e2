name: ials
family: ials
