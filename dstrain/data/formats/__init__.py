"""This package has a reader for each file format. Each yields rows, starting from a bookmark.

Text formats are not read through Arrow, which guesses types: it would turn "007" into 7 and "NA"
into null, and could not name the line of a bad row.
"""
