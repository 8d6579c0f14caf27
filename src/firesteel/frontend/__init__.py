"""Only names that users' pickles hold. They must stay importable from here."""
