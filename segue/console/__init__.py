"""`segue console`: one live web page that shows a fleet."""
