"""`report.html`. It reads only the files of a run folder, and needs no torch."""
