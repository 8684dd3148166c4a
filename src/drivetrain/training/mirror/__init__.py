"""`run.mirror`: a copy of the run folder at a URL, from which a job resumes on a host with an empty disk."""
