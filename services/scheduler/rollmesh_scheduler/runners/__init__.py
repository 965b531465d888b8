"""Which runners are present, and what each may do."""
