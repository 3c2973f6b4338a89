"""The terms of the student's loss."""
