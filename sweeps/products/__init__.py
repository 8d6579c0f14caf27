"""Seeded random products, convolutions and attention, of every kind that a CPU generates."""
