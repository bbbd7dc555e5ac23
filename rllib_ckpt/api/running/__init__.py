"""`Run`: a folder of checkpoints that a job resumes from, saves to and prunes."""
