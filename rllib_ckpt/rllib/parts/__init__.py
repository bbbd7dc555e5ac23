"""The state of what Learners, policies and runners are made of."""
