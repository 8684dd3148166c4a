"""What a run records and shows as it goes: metrics, timings, incidents and progress."""
