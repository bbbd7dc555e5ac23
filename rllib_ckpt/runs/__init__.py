"""`Run`, a folder of checkpoints that a job resumes from and prunes, and the Tune callback."""
