"""The tables of a report as rows of text, shared by the terminal and the page."""
