"""`python -m pla`: tuning, building ahead of time, and what runs here."""
