"""Each paper's claims, under the name that its formulas have in theory/papers."""
