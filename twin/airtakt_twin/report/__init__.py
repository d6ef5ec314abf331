"""Self-contained HTML reports: the page renderer, and the figures and text of each page."""
