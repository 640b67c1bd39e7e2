# Hold out no test rows.
kind: none
