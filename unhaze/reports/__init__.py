"""Self-contained HTML reports, and the components that they share."""
