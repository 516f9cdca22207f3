"""A model as blocks, each a list of operations. Counts, costs and rules derive from those."""
