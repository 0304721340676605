"""Results as text, charts and a page of HTML."""
