"""Reports for people: tables in a terminal, and a page for a browser."""
