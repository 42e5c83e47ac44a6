"""Upgrades of what earlier releases stored. No other part of the package knows that there were any.

Each module serves one kind of folder. A reader checks a document's `format_version`, passes the document through its
migration, and from then on sees only today's form. A migration works on JSON and arrays, and rewrites no file.
"""
