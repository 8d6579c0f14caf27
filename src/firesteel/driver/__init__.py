"""A plain graph through lowering, scheduling and building."""
