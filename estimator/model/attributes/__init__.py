"""What training changes in plain attributes, which checkpoints hold with no code from the user."""
