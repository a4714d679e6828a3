"""What makes two versions of the user's own code the same experiment."""
