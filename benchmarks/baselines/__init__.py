"""Programs that do the same work with no Segue around it, to show the limit."""
