"""The process's one journal. The entry points hand it down; nothing below them reaches for it."""

from firesteel.reporting.journal import Journal

JOURNAL = Journal()
