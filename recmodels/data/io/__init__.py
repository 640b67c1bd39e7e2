"""Reading files and in-memory tables into validated columns, and writing tables out.

A source goes through four steps, which `reading` drives:

1. `sources` opens it as a `RawTable` of cells that have no meaning yet.
2. `roles` decides which column is the user, the item, the rating and so on.
3. `validation` parses those columns, with `texts`, `numbers` and `times`, and checks every row.
4. `attributes` parses the remaining columns of a table of users or of items.
"""
