"""What `communication` saves and costs: the figures in docs/communication.md."""
